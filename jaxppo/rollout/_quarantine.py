"""Keeps an env's NaN or infinity away from the weights and normalisers, and says where it was."""

import jax
import jax.numpy as jnp

from jaxppo import masked
from jaxppo.types import Array, Metrics, Trajectory


def quarantine(trajectory: Trajectory) -> tuple[Trajectory, Metrics]:
    """Masks out each row that holds one, whole: advantages and memory run along a row.

    The metrics count such steps by source, and place the first. They are NaN if there is none.
    """
    mask = trajectory.mask
    faults = {"reward": _not_finite(trajectory.reward)}
    for (path, before), after in zip(
        jax.tree.leaves_with_path(trajectory.observation),
        jax.tree.leaves(trajectory.next_observation),
        strict=True,
    ):
        if jnp.issubdtype(before.dtype, jnp.floating):
            name = f"observation{jax.tree_util.keystr(path)}"
            faults[name] = _not_finite(before) | _not_finite(after)
    faults["policy"] = _not_finite(trajectory.log_prob)
    table = jnp.stack(list(faults.values())) & mask
    faulty = table.any(0)
    first = jnp.argmax(faulty.T)
    counts = table.sum((1, 2))
    numbers = jnp.where(counts > 0, counts, jnp.nan)
    place = jnp.where(faulty.any(), jnp.stack(jnp.divmod(first, len(mask))), jnp.nan)
    metrics = {f"nonfinite/{name}": n for name, n in zip(faults, numbers, strict=True)}
    metrics |= {"nonfinite/first_time": place[0], "nonfinite/first_env": place[1]}
    clean = ~faulty.any(1)
    context = masked.zero_out(trajectory.context, clean)
    return trajectory.replace(mask=mask & clean[:, None], context=context), metrics


def _not_finite(x: Array) -> Array:
    return ~jnp.isfinite(x).all(range(2, x.ndim))
