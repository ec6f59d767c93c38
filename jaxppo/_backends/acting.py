"""Where a policy acts in envs that Python steps, and so needs an answer at every step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from jaxppo._backends import backend
from jaxppo.types import Tree

# A core does so many in about half a millisecond. Waiting for an accelerator takes as long.
_MOST_HOST_MULTIPLICATIONS = 20_000_000
# With fewer rows, a product takes as long as reading its weights does.
_FEWEST_ROWS = 8


class Placement(NamedTuple):
    """The default is that of a machine without an accelerator."""

    platform: str = "cpu"
    """The one whose code acts."""
    host: jax.Device | None = None
    """The CPU, if that acts beside an accelerator. None: the device that holds the weights."""

    @property
    def on_accelerator(self) -> bool:
        return self.platform != "cpu"

    @property
    def has_accelerator(self) -> bool:
        return self.on_accelerator or self.host is not None


def place(act: Callable[..., Tree], inputs: Callable[[], Tree], rows: int) -> Placement:
    """Chooses by the size of a step of so many `rows`. `inputs` gives `act`'s, for one row."""
    if backend.on_cpu():
        return Placement()
    try:
        host = jax.local_devices(backend="cpu")[-1]
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return Placement(backend.platform())
    program, _ = _needed(act, *jax.eval_shape(inputs))
    is_small = _multiplications(program) * max(rows, _FEWEST_ROWS) <= _MOST_HOST_MULTIPLICATIONS
    return Placement("cpu", host) if is_small else Placement(backend.platform())


def inputs_read(function: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Says of each array among the arguments whether the function's results depend on it."""
    return jax.tree.unflatten(jax.tree.structure(arguments), _needed(function, *arguments)[1])


def _needed(function: Callable[..., Tree], *arguments: Tree) -> tuple[core.Jaxpr, list[bool]]:
    program = jax.make_jaxpr(function)(*arguments).jaxpr
    return partial_eval.dce_jaxpr(program, [True] * len(program.outvars))


def _multiplications(program: core.Jaxpr) -> int:
    """Counts those of products and convolutions, and one for any other number that is made."""
    total = 0
    for step in program.eqns:
        if inner := list(core.jaxprs_in_params(step.params)):
            total += sum(map(_multiplications, inner)) * step.params.get("length", 1)
        else:
            total += sum(getattr(x.aval, "size", 0) for x in step.outvars) * _terms(step)
    return total


def _terms(step: Any) -> int:
    """How many products each number of an operation's result adds up."""
    if step.primitive is jax.lax.dot_general_p:
        (summed, _), _ = step.params["dimension_numbers"]
        return math.prod(step.invars[0].aval.shape[axis] for axis in summed)
    if step.primitive is jax.lax.conv_general_dilated_p:
        kernel = step.invars[1].aval
        return kernel.size // kernel.shape[step.params["dimension_numbers"].rhs_spec[0]]
    return 1
