"""While a checkpoint is read, the devices hold nothing that it replaces."""

import gc

import jax
import pytest
from probes import Aim, tiny
from rlhf_runs import tiny_rlhf
from tiny_models import write_model

import jaxppo
from jaxppo._store.checkpoint import Checkpoint
from jaxppo._store.folder import RunFolder
from jaxppo.run import start as _start
from jaxppo.run.journal import parts_of
from jaxppo.task import weights_of

SMALL_CHANGE = 256  # Bytes, for keys and counters.


class Drift(Aim):
    """Keeps a key in its state. A checkpoint holds keys as numbers, with one more axis."""

    def reset(self, key):
        return key, super().reset(key)[1]

    def step(self, state, action, key):
        return state, action, 0.0, False, False


def buffers(arrays):
    """Those of the first device, by address, because several arrays may share one."""
    shards = [s for x in arrays for s in x.addressable_shards if s.device == jax.devices()[0]]
    return {shard.data.unsafe_buffer_pointer(): shard.data.nbytes for shard in shards}


def size(tree):
    return sum(buffers(jax.tree.leaves(tree)).values())


@pytest.fixture
def held_beside(monkeypatch):
    """Calls a function. Returns its result, and the new bytes alive as each part was first read."""
    restore = Checkpoint.restore

    def held_beside(function):
        gc.collect()
        before, held = jax.live_arrays(), []

        def watched(*arguments):
            now = buffers(jax.live_arrays())
            held.append(sum(now[address] for address in now.keys() - buffers(before).keys()))
            return restore(*arguments)

        monkeypatch.setattr(Checkpoint, "restore", watched)
        return function(), held

    return held_beside


@pytest.mark.parametrize("kind", ["control", "language"])
def test_a_run_is_restored_into_shapes(kind, held_beside, tmp_path):
    config = tiny(env=Drift(), network=jaxppo.networks.MLP((64,)))
    if kind == "language":
        config = tiny_rlhf(write_model(tmp_path / "model", "llama", num_hidden_layers=1))
    config, folder = config.replace(devices=4, model_shards=2), RunFolder("run")
    with config.build() as task:
        starter = _start.Starter(task)
        new, frozen, counts, _ = _start.begin(config, starter, {})
        folder.latest.save(1, parts_of(new), vars(counts))
        folder.write({"type": "Config"}, {"kind": kind})
        assert size(weights_of(new)) > 10 * SMALL_CHANGE

        for restore in (
            lambda: _start.resume(config, starter, folder, {}),
            lambda: _start.begin(config.replace(init_from="run"), starter, {}),
        ):
            start, held = held_beside(restore)
            assert size(frozen) <= held[0] < size(frozen) + SMALL_CHANGE
            assert held[-1] < size((frozen, weights_of(new))) + SMALL_CHANGE
            pairs = zip(jax.tree.leaves(start[:2]), jax.tree.leaves((new, frozen)), strict=True)
            for ours, expected in pairs:
                assert ours.sharding.is_equivalent_to(expected.sharding, ours.ndim)
                assert ours.dtype == expected.dtype


def test_a_sweep_resumes_without_new_states(held_beside):
    config = tiny(run_dir="sweep", total_steps=128)
    jaxppo.sweep(config.replace(callbacks=[lambda _: True]), {"seed": [0, 1]})
    result, held = held_beside(lambda: jaxppo.sweep(config, {"seed": [0, 1]}))
    assert [member.iterations for member in result] == [2, 2]
    assert held[0] < SMALL_CHANGE
