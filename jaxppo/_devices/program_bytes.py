"""The memory that a traced program needs, known before it is compiled."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core


def tree_bytes(tree: Any) -> int:
    return sum(map(array_bytes, jax.tree.leaves(tree)))


def array_bytes(x: Any) -> int:
    """0 for what is no array, such as the token that orders a program's effects."""
    return math.prod(x.shape) * x.dtype.itemsize if hasattr(x, "shape") else 0


def program_bytes(
    program: core.Jaxpr, size: Callable[[Any], int] = array_bytes, *, frees: bool = True
) -> int:
    """The most that a program holds at once, if each result is kept until its last use.

    Without `frees` every result is kept, which gives a bound whatever order the compiler picks.
    """
    last_use = {id(x): index for index, step in enumerate(program.eqns) for x in step.invars}
    last_use |= {id(x): len(program.eqns) for x in program.outvars}
    freed = [0] * (len(program.eqns) + 1)
    live = peak = 0
    for index, step in enumerate(program.eqns):
        inner = [program_bytes(x, size, frees=frees) for x in core.jaxprs_in_params(step.params)]
        if not frees:
            peak += sum(inner) + sum(size(x.aval) for x in step.outvars)
            continue
        made = {id(x): size(x.aval) for x in step.outvars if id(x) in last_use}
        peak = max(peak, live + max([*inner, sum(made.values())]))
        for result, taken in made.items():
            freed[last_use[result]] += taken
        live += sum(made.values()) - freed[index]
    return peak
