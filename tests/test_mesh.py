"""Meshes over devices that this machine lacks. The stubs have what JAX reads of real ones."""

import dataclasses
import itertools
import random

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from probes import tiny

import jaxppo
from jaxppo._devices import sharding


@dataclasses.dataclass(frozen=True)
class Card:
    id: int
    process_index: int
    slice_index: int
    coords: tuple = ()
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100 80GB HBM3"
    core_on_chip: int = 0


def cards(processes):
    """Takes each process's host and number of cards. XLA numbers the cards host by host."""
    places = sorted((host, i) for i, (host, count) in enumerate(processes) for _ in range(count))
    return [Card(number, process, host) for number, (host, process) in enumerate(places)]


@pytest.fixture
def see(monkeypatch):
    def see(devices):
        shuffled = random.Random(0).sample(devices, len(devices))
        monkeypatch.setattr(jax, "devices", lambda: shuffled)
        monkeypatch.setattr(jax, "process_count", lambda: len({d.process_index for d in devices}))

    return see


@pytest.mark.parametrize(
    ("processes", "shards", "hosts_in_a_copy"),
    [
        ([(0, 8), (1, 8)], 1, 1),
        ([(0, 8), (1, 8)], 4, 1),
        ([(0, 8), (1, 8)], 8, 1),
        ([(0, 4), (1, 4), (2, 4), (3, 4)], 8, 2),
        ([(0, 1), (1, 1)] * 4, 4, 1),  # Ranks that are dealt to the hosts in turn.
        ([(0, 1)] * 4 + [(1, 1)] * 2, 2, 1),
    ],
)
def test_a_copy_of_the_weights_spans_the_fewest_hosts(see, processes, shards, hosts_in_a_copy):
    devices = cards(processes)
    see(devices)
    mesh = sharding.make_mesh(None, shards)
    assert dict(mesh.shape) == {"data": len(devices) // shards, "model": shards}
    assert mesh.axis_types == (AxisType.Auto,) * 2
    assert set(mesh.devices.flat) == set(devices)
    assert {len({card.slice_index for card in copy}) for copy in mesh.devices} == {hosts_in_a_copy}
    # Rows follow the flat order, and each process's are one stretch.
    owners = [owner for owner, _ in itertools.groupby(d.process_index for d in mesh.devices.flat)]
    assert sorted(owners) == list(range(len(processes)))
    if processes == sorted(processes):
        assert owners == sorted(owners)


@pytest.mark.parametrize("slices", [1, 2])
def test_tpus_keep_the_layout_that_jax_gives_each_slice(see, slices):
    grid = [(x, y, 0) for y in range(4) for x in range(2)]
    chips = [
        [Card(8 * s + i, s, s, coords, "tpu", "TPU v5 lite") for i, coords in enumerate(grid)]
        for s in range(slices)
    ]
    see(list(itertools.chain(*chips)))
    expected = [jax.make_mesh((2, 4), ("a", "b"), devices=part).devices for part in chips]
    assert list(expected[0].flat) != chips[0]
    assert sharding.make_mesh(None, 4).devices.tolist() == np.concatenate(expected).tolist()


def test_what_cannot_work_on_several_hosts_is_refused(see, monkeypatch):
    see(cards([(0, 8), (1, 8)]))
    with pytest.raises(ValueError, match=r"devices is 8, .* all 16\. .*CUDA_VISIBLE_DEVICES"):
        sharding.make_mesh(8)
    with pytest.raises(ValueError, match=r"model_shards is 3, but must divide .* 16"):
        sharding.make_mesh(None, 3)
    see(cards([(0, 8), (1, 4)]))
    unequal = "Process 0 has 8 devices and process 1 has 4"
    with pytest.raises(ValueError, match=unequal):
        sharding.make_mesh(None)
    monkeypatch.setattr("jaxppo._devices.processes.count", lambda: 2)
    with pytest.raises(ValueError, match=unequal):
        jaxppo.train(tiny(devices=None))
