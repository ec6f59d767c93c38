"""A hand-written policy: the baseline, and the expert for imitation."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo.dialogue._acts import MAX_ACTS, ActLayout, SystemActs, join
from jaxppo.types import Array

_MAX_QUESTIONS = 3


@dataclasses.dataclass(frozen=True)
class RulePolicy:
    """Asks until the search is narrow, offers, answers and books.

    It reads the observation alone, so the same one serves every `Simulator`.
    """

    asks_again: bool = False
    """Whether it asks again for low-confidence values, or accepts whatever it hears."""

    def act(self, observation: Mapping[str, Any]) -> Any:
        """Takes one observation or a batch, as `Agent.act` does."""
        if not (isinstance(observation, Mapping) and "system_acts" in observation):
            raise ValueError("RulePolicy takes the observations of a dialogue.Simulator only.")
        arrays = {name: jnp.asarray(part) for name, part in observation.items()}
        action = (_act if arrays["domain"].ndim == 1 else _act_on_batch)(arrays, self.asks_again)
        return action if isinstance(action, jax.core.Tracer) else np.asarray(action)


@jax.jit
def _act(observation: dict[str, Array], asks_again: Array) -> Array:
    seen = {name: part.astype(bool) for name, part in observation.items()}
    layout = ActLayout(*(len(seen[name]) for name in ("constraints", "details", "requested")))
    allowed = layout.system_acts(seen["allowed"])
    _, offer_fits, wants_booking, booked = seen["status"]
    several_match = ~seen["matches"][:2].any()

    constraints, details = jnp.split(allowed.request, [layout.constraints])
    uncertain, uncertain_details = jnp.split(seen["doubtful"] & asks_again, [layout.constraints])
    uncertain &= ~offer_fits
    constraints &= (~seen["constraints"] & several_match & ~offer_fits) | uncertain
    details &= (~seen["details"] | uncertain_details) & wants_booking
    acts = SystemActs(
        offer=allowed.offer & ~offer_fits & ~constraints.any(),
        nooffer=allowed.nooffer & ~uncertain.any(),
        book=allowed.book & offer_fits & wants_booking & ~booked & ~uncertain_details.any(),
        inform=seen["requested"] & offer_fits,
        request=_first(join(constraints, details), _MAX_QUESTIONS),
        reqmore=jnp.zeros((), bool),
    )
    chosen = _first(join(*acts._replace(reqmore=~join(*acts).any())), MAX_ACTS)

    # The nth act that is allowed in this domain is the nth that the action's mask allows.
    ranks = jnp.where(chosen & seen["allowed"], seen["allowed"].cumsum(), -1)
    mask = seen["action_mask"]
    return (mask & (mask.cumsum()[:, None] == ranks).any(1)).astype(jnp.int8)


_act_on_batch = jax.jit(jax.vmap(_act, (0, None)))


def _first(bits: Array, most: int) -> Array:
    return bits & (bits.cumsum() <= most)
