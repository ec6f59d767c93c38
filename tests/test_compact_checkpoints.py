"""The checkpoints of a sweep's members keep the promises of orbax's."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxppo._store.checkpoints import Checkpoints


@pytest.fixture
def saved():
    parts = {
        "weights": {"a": jnp.arange(6.0).reshape(2, 3).T, "b": jnp.ones(2, jnp.bfloat16)},
        "training": {"key": jax.random.key(3), "done": jnp.array(True), "none": jnp.zeros((2, 0))},
    }
    checkpoints = Checkpoints(Path("latest"), keep=2)
    checkpoints.save(7, parts, {"steps": 2**70}, compact=True)
    return checkpoints, parts


def test_arrays_of_any_type_and_the_notes_come_back(saved):
    checkpoints, parts = saved
    assert len(list(Path("latest/7").iterdir())) == 4
    assert checkpoints.at(7).notes() == {"steps": 2**70}
    for part, tree in parts.items():
        for name, array in checkpoints.at(7).restore(part, tree).items():
            assert (array.dtype, array.shape) == (tree[name].dtype, tree[name].shape)
            assert (array == tree[name]).all()
    others = tuple(parts["weights"].keys() - {"a"})
    only_a = checkpoints.at(7).restore("weights", {"a": jnp.zeros((3, 2))}, others)
    np.testing.assert_array_equal(only_a["a"], [[0, 3], [1, 4], [2, 5]])


def test_another_type_is_refused(saved):
    checkpoints, parts = saved
    with pytest.raises(ValueError, match=r"b is bfloat16\[2\] there, and float32\[2\] here"):
        checkpoints.at(7).restore("weights", parts["weights"] | {"b": jnp.ones(2)})


@pytest.mark.parametrize("name", ["training.msgpack", "weights.msgpack", "notes.json"])
def test_damage_is_found_in_the_parts_that_are_needed(saved, name):
    checkpoints, path = saved[0], Path("latest/7", name)
    assert checkpoints.at(7).damage() is None
    path.write_bytes(path.read_bytes()[:-1] + b"#")
    assert f"{name} is changed" in checkpoints.at(7).damage()
    assert (checkpoints.at(7).damage(("training",)) is None) == (name == "training.msgpack")
