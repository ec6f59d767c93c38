"""The programs that `train` and `sweep` run for envs, as XLA builds them for H100s."""

import math

import h100
import hlo
import jax
import pytest
from probes import Glimpse

import jaxppo
from jaxppo import networks, presets

CONFIGS = {
    "control": jaxppo.Config(env="CartPole-v1", num_envs=4096, target_kl=0.02),
    "recurrent": jaxppo.Config(
        env="Pendulum-v1", network=networks.GRU(), num_envs=1024, rollout_steps=32
    ),
    "images": jaxppo.Config(env=Glimpse(84), network=networks.CNN(), num_envs=256),
    "dialogue": presets.dialogue.replace(num_envs=1024),
}
MOST_KERNELS = {"control": 2_600, "recurrent": 6_000, "images": 5_500, "dialogue": 2_300}
MOST_MEGABYTES = {
    "control": {1: 400, 8: 100},
    "recurrent": {1: 120, 8: 20},
    "images": {1: 7000, 8: 1300},
    "dialogue": {1: 50, 8: 8},
}
# By the same counts, with plain float32 layers, and with Flax's GRU cell in a scan.
UNFUSED_BYTES, UNHOISTED_KERNELS = 94.3e9, 52_431


def weights_of(config):
    with config.replace(devices=1).build() as task:
        return sum(
            x.size for x in jax.tree.leaves(task.hooks.footprint.shapes(task).variables.params)
        )


def numbers_moved(operation):
    return max(math.prod(shape) for _, shape in operation.shapes)


@pytest.mark.parametrize("cards", [1, 8])
@pytest.mark.parametrize("kind", CONFIGS)
def test_an_iteration(kind, cards):
    config = CONFIGS[kind].replace(quiet=True)
    compiled = h100.main_program(config, cards)
    operations = hlo.operations(compiled)
    print(hlo.kernels(operations), "kernels")
    assert not hlo.waits(operations)
    assert hlo.kernels(operations) <= MOST_KERNELS[kind]

    collectives = hlo.collectives(operations)
    if cards == 1:
        assert not collectives
    else:
        # In the loops, only the gradient and the step's count and metrics cross between cards.
        in_loops = [x for x in collectives if x.loops]
        assert {x.loops for x in in_loops} == {(config.epochs * config.minibatches,)}
        assert len(in_loops) <= 2
        assert 0 <= sum(map(numbers_moved, in_loops)) - weights_of(config) < 20
        # No rows travel: the most is a flag for each step, to place the first NaN.
        others = [numbers_moved(x) for x in collectives if not x.loops]
        assert max(others) <= config.num_envs * config.rollout_steps

    needed = h100.bytes_needed(compiled)
    assert needed < MOST_MEGABYTES[kind][cards] * 1e6
    with h100.machine(cards):
        assert 0.55 < sum(jaxppo.dry_run(config).values()) / needed < 1.6


@pytest.mark.parametrize(("dtype", "share"), [("float32", 0.8), ("bfloat16", 0.5)])
def test_a_wide_network_fuses_bias_and_activation_into_its_products(dtype, share):
    operations = hlo.operations(h100.main_program(h100.WIDE_LARGE.replace(dtype=dtype), 1))
    print(hlo.bytes_moved(operations), "bytes")
    assert hlo.bytes_moved(operations) <= share * UNFUSED_BYTES
    kinds = ({y.kind for y in hlo.unfused(x.fused)} for x in operations)
    with_tanh = [x for x in kinds if "tanh" in x]
    assert with_tanh
    assert all({"dot", "add"} <= x for x in with_tanh)


@pytest.mark.parametrize(
    ("network", "most"), [(networks.MinGRU(128), 4_000), (networks.GRU(128), UNHOISTED_KERNELS / 3)]
)
def test_a_memory_takes_few_kernels(network, most):
    operations = hlo.operations(h100.main_program(h100.RECURRENT.replace(network=network), 1))
    print(hlo.kernels(operations), "kernels")
    assert not hlo.waits(operations)
    assert hlo.kernels(operations) <= most


@pytest.mark.parametrize("cards", [1, 8])
def test_a_sweep_launches_no_more_for_its_members_and_shares_nothing(cards):
    config, members = jaxppo.Config(env="CartPole-v1", num_envs=4, target_kl=0.02), 2048
    compiled = h100.sweep_program(config, cards, members)
    operations = hlo.operations(compiled)
    print(hlo.kernels(operations), "kernels")
    assert not hlo.waits(operations)
    assert not hlo.collectives(operations)
    assert hlo.kernels(operations) <= 2_600
    assert h100.bytes_needed(compiled) < 1e6 * members / cards
