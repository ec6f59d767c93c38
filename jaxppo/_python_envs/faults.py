"""The error for an env's invalid output. A caller that knows the env's name adds it."""

import contextlib
import reprlib
from collections.abc import Iterator
from typing import Any

from jaxppo._utils.messages import printable

MISSING_MASK = (
    'info["action_mask"] came with some steps or resets and not with others; give it with all.'
)


class EnvFault(ValueError):
    """An env's output is invalid. The text is a clause that can follow "In the env X, "."""


def sentence(env: str | None, clause: object) -> str:
    """Makes a clause a message about an env or, with None, about what an agent was given."""
    text = str(clause)
    return printable(f"In the env {env}, {text}" if env else text[0].upper() + text[1:])


@contextlib.contextmanager
def naming(env: str | None, advice: str = "") -> Iterator[None]:
    """Turns an `EnvFault` into an error that names the env."""
    try:
        yield
    except EnvFault as fault:
        raise ValueError(sentence(env, f"{fault} {advice}".rstrip())) from fault.__cause__


def shown(value: Any) -> str:
    return reprlib.repr(value)
