"""Builds a run's programs with XLA's GPU compiler, for H100s that need not exist. Nothing runs."""

import contextlib
import functools
from unittest import mock

import jax
from jax.experimental import topologies

from jaxppo import Config, networks
from jaxppo._devices import sharding
from jaxppo._tools.sweeps import stack
from jaxppo.run import compilation, start

WIDE_LARGE = Config(
    env="CartPole-v1",
    num_envs=4096,
    network=networks.MLP((256, 256)),
    normalize_observations=False,
    normalize_rewards=False,
    target_kl=None,
)
"""The benchmarks' workload of that name."""
RECURRENT = Config(env="CartPole-v1", num_envs=1024, network=networks.GRU(128))

MEMORY = 84_942_979_072
# NVIDIA's figures for the H100 SXM, under the names of XLA's GpuDeviceInfoProto.
_CARD = {
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3_352 * 10**9,
    "l2_cache_size": 50 << 20,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}
_TARGET = (
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info {major: 9 minor: 12} "
    f"gpu_device_info {{{' '.join(f'{name}: {value}' for name, value in _CARD.items())}}}"
)


@contextlib.contextmanager
def machine(cards):
    """Makes jaxppo see that many H100s, and so trace the code that it has for them."""
    jax.devices()  # The plugin registers itself when the first backend starts.
    layout = topologies.get_topology_desc(
        "", "cuda", target_config=_TARGET, topology=f"1x1x{cards}"
    )
    with (
        mock.patch("jax.devices", return_value=list(layout.devices)),
        mock.patch("jax.default_backend", return_value="gpu"),
    ):
        yield


def placed(shapes, shardings):
    """Gives shapes one sharding for all, or one each."""
    return jax.tree.map(
        lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place),
        shapes,
        jax.tree.broadcast(shardings, shapes),
    )


def first_state(task):
    """Returns the shapes and places of a run's state and frozen weights, as `train` makes them."""
    starter = start.Starter(task)
    return starter.state_shapes, starter.input_shapes[1]


def main_program(config, cards):
    """Compiles whole iterations for a JAX env, and otherwise the update."""
    with machine(cards), config.build() as task:
        state, frozen = first_state(task)
        program = compilation.main_program(task, state, task.hooks.compilation.reset_pool)
        if task.collector.traceable:
            return program.lower(state, frozen, 1).compile()
        rollout = placed(task.hooks.footprint.shapes(task).trajectory, sharding.by_row(task.mesh))
        return program.lower(state, rollout, frozen).compile()


def sweep_program(config, cards, members):
    """Compiles an iteration of members that differ in their seeds and coefficients."""
    with machine(cards), config.replace(devices=1).build() as task:
        mesh, inputs = sharding.make_mesh(cards), stack.Inputs(*first_state(task))
        stacked = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((members, *x.shape), x.dtype),
            (inputs, jax.ShapeDtypeStruct((), "int32")),
        )
        program = stack.for_all(
            functools.partial(stack.advance_member, task, task.hooks.compilation.reset_pool), mesh
        )
        return program.lower(*placed(stacked, sharding.by_row(mesh))).compile()


def bytes_needed(compiled):
    """On each card: arguments, results that reuse no argument's place, and scratch."""
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
