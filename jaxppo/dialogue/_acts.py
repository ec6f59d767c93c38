"""Dialogue acts, and their positions in vectors.

A dialogue is about one domain at a time, so inside the simulator an act is a position within that
domain, padded to the largest one. Only the action and its mask span all domains.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxppo.dialogue._domains import Domain
from jaxppo.types import Array

MAX_ACTS = 4
"""How many acts the user takes in, and says, in one turn."""


class Act(NamedTuple):
    """What one bit of the action stands for."""

    domain: str
    intent: str
    slot: str | None = None


REQMORE = Act("general", "reqmore")


class SystemActs(NamedTuple):
    """One bit for each system act, in spoken order. A slot is a constraint or a booking detail."""

    offer: Array
    nooffer: Array
    book: Array
    inform: Array
    """`[requests]`"""
    request: Array
    """`[slots]`"""
    reqmore: Array


class UserActs(NamedTuple):
    inform: Array
    """`[slots]`"""
    book: Array
    request: Array
    """`[requests]`"""


def join(*parts: Any) -> Array:
    return jnp.concatenate([jnp.atleast_1d(part) for part in parts])


class ActLayout(NamedTuple):
    """The sizes of the act vectors: the most slots of each kind that any domain has."""

    constraints: int
    details: int
    requests: int

    @classmethod
    def of(cls, domains: Sequence[Domain]) -> "ActLayout":
        parts = zip(*((d.constraints, d.booking, d.requests) for d in domains), strict=True)
        return cls(*(max(1, *map(len, part)) for part in parts))

    @property
    def slots(self) -> int:
        return self.constraints + self.details

    def system_acts(self, vector: Any) -> SystemActs:
        informs, requests = vector[3 : 3 + self.requests], vector[3 + self.requests : -1]
        return SystemActs(vector[0], vector[1], vector[2], informs, requests, vector[-1])

    def user_acts(self, vector: Any) -> UserActs:
        return UserActs(vector[: self.slots], vector[self.slots], vector[self.slots + 1 :])

    def slot_names(self, domain: Domain) -> list[str | None]:
        constraints = _padded(domain.constraints, self.constraints)
        return constraints + _padded(list(domain.booking), self.details)

    def system_names(self, domain: Domain) -> list[Act | None]:
        """Names each position of `SystemActs`; None where this domain has no such act."""
        return [
            Act(domain.name, "offer"),
            Act(domain.name, "nooffer") if domain.constraints else None,
            Act(domain.name, "book") if domain.booking else None,
            *_acts(domain, "inform", _padded(domain.requests, self.requests)),
            *_acts(domain, "request", self.slot_names(domain)),
            REQMORE,
        ]

    def user_names(self, domain: Domain) -> list[Act | None]:
        return [
            *_acts(domain, "inform", self.slot_names(domain)),
            Act(domain.name, "book") if domain.booking else None,
            *_acts(domain, "request", _padded(domain.requests, self.requests)),
        ]


def all_acts(domains: Sequence[Domain]) -> tuple[Act, ...]:
    """Names the action's bits. `RulePolicy` needs each domain's in the order of `SystemActs`."""
    layout = ActLayout.of(domains)
    return (*(act for d in domains for act in layout.system_names(d)[:-1] if act), REQMORE)


def _padded(slots: Sequence[str], size: int) -> list[str | None]:
    return [*slots, *[None] * (size - len(slots))]


def _acts(domain: Domain, intent: str, slots: list[str | None]) -> list[Act | None]:
    return [Act(domain.name, intent, slot) if slot else None for slot in slots]
