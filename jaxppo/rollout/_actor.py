"""Chooses the actions for envs that Python steps, on the host's CPU or on the learner's device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxppo._backends import acting, backend, compiler
from jaxppo._backends.quick_call import quick_call
from jaxppo._devices import programs, sharding
from jaxppo._python_envs import PolicyInput
from jaxppo.networks import ActorCritic, blank
from jaxppo.rollout import _frames
from jaxppo.rollout._trajectories import Choice, choose, draw_noise
from jaxppo.types import Array, Tree, Variables


def placement_for(policy: ActorCritic, rows: int) -> acting.Placement:
    """Says where a policy should act for so many rows at a time."""

    def inputs() -> tuple[Variables, Tree]:
        return policy.init(jax.random.key(0)), blank(policy.observation_space, 1)

    return acting.place(functools.partial(_decide, policy), inputs, rows)


def coefficients_read(policy: ActorCritic, variables: Variables) -> list[str]:
    """Names those on which a policy's actions or memory depend."""
    observation = blank(policy.observation_space, 1)
    read, _ = acting.inputs_read(functools.partial(_decide, policy), variables, observation)
    return [name for name, is_read in read.coefficients.items() if is_read]


def _decide(policy: ActorCritic, variables: Variables, observation: Tree) -> Tree:
    decision = policy.decide(variables, observation, policy.blank_memory(1))
    return decision.distribution, decision.memory


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedVariables:
    """Variables as a short, flat list: each array and container of a `jit` call slows it."""

    arrays: list[Array]
    scalars: Any
    structure: Any = dataclasses.field(metadata={"static": True})
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    """Those of the coefficients in `scalars`."""

    @classmethod
    def of(cls, variables: Variables) -> "PackedVariables":
        others = dict(variables.coefficients)
        names = tuple(name for name, x in others.items() if x.shape == () and x.dtype == np.float32)
        scalars = np.array([float(others.pop(name)) for name in names], np.float32)
        arrays, structure = jax.tree.flatten(variables.replace(coefficients=others))
        return cls(arrays, scalars, structure, names)

    def unpacked(self) -> Variables:
        variables = self.structure.unflatten(self.arrays)
        named = dict(zip(self.names, self.scalars, strict=True))
        return variables.replace(coefficients=variables.coefficients | named)


class Actor:
    """Acts for `own_rows` of a rollout's `rows`, on one device: a batch is too small for more."""

    def __init__(
        self, policy: ActorCritic, placement: acting.Placement, time: int, rows: int, own_rows: int
    ) -> None:
        self._host = placement.host
        params = jax.eval_shape(lambda: policy.init(jax.random.key(0)).params)
        options = functools.partial(compiler.for_many_calls, params, on_host=bool(self._host))

        def noise(variables: Variables, key: Array) -> Tree:
            with backend.assume(placement.platform):
                return draw_noise(policy, variables, key, time, rows)

        def act(frames: Tree, packed: PackedVariables, observation: Tree, *inputs: Tree) -> Tree:
            with backend.assume(placement.platform):
                chosen = choose(policy, packed.unpacked(), observation, *inputs)
            return frames and _frames.appended(frames, observation), chosen

        self._noise = programs.Shared(noise, compiler_options=options(own_rows * time))
        self._act = quick_call(act, options(own_rows), on_cpu=not placement.on_accelerator)

    def load(self, variables: Variables, key: Array) -> tuple[PackedVariables, Array, Tree]:
        """Returns the weights and the key where they act, and all rows' noise as NumPy arrays.

        All processes must call it together.
        """
        variables, key = sharding.local_copy((variables, key))
        if self._host:
            impl = jax.random.key_impl(key)
            # A copy, because the update writes over the arrays that a CPU's `device_get` shows.
            fetched = jax.tree.map(np.array, jax.device_get((variables, jax.random.key_data(key))))
            variables, bits = jax.device_put(fetched, self._host)
            key = jax.random.wrap_key_data(bits, impl=impl)
        noise = self._noise(variables, key)
        return PackedVariables.of(variables), key, jax.device_get(noise)

    def start(
        self, packed: PackedVariables, frames: Tree, view: PolicyInput, memory: Tree, noise: Tree
    ) -> tuple[Tree, Callable[[], tuple[Tree, Choice]]]:
        """Returns `frames` with this observation, and a function that waits for the actions."""
        return self._act(frames, packed, view.observation, memory, noise, view.action_mask)
