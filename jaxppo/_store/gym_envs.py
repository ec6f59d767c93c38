"""Finds the arguments that a Gymnasium env and its wrappers were made with."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from jaxppo._store.digests import Keywords
from jaxppo._store.sources import is_installed

Parts = Iterator[tuple[str, Any, bool]]
"""Each part's name and value, and whether it was declared."""

# These leave the task as it is.
_PASSIVE_WRAPPERS = (
    gymnasium.wrappers.RecordVideo,
    gymnasium.wrappers.PassiveEnvChecker,
    gymnasium.wrappers.OrderEnforcing,
)


def parts_of(env: Any, attributes: Callable[[Any, bool], Parts]) -> Parts:
    """Yields the wrappers from the outside in, then the env. `attributes` reads any object."""
    names: list[str] = []
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if not isinstance(env, _PASSIVE_WRAPPERS):
            names.append(name := type(env).__name__)
            name += str(names.count(name)) * (names.count(name) > 1)
            yield name, type(env), True
            yield name, Keywords(vars(env).get("_saved_kwargs", {})), True
            if not is_installed(type(env).__module__):
                own = (x for x in attributes(env, True) if x[0] and x[1] is not env.env)
                yield from ((f"{name}.{n}", x, taken) for n, x, taken in own)
        env = env.env
    yield "layers", " ".join(names), True
    if spec := vars(env).get("spec"):
        yield from (("spec.name", spec.id, True), ("spec", Keywords(spec.kwargs), True))
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        yield "first", env.envs[0], True
    elif isinstance(env, gymnasium.vector.AsyncVectorEnv):
        yield "make", env.env_fns[0], True
    else:
        yield from ((f"unwrapped.{n}".rstrip("."), x, own) for n, x, own in attributes(env, False))
