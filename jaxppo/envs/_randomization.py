"""Domain randomisation by a function of Playground's or Brax's, for one env at a time.

Such a function maps a model and a batch of keys to a batched model and its `in_axes` for `vmap`.
A *world* is what it makes of one key: the model's batched fields, by name.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxppo.types import Array

World = dict[str, Array]
# Where Playground's and Brax's own wrappers put an env's model.
_MODEL_ATTRIBUTES = "_mjx_model", "sys"
_WORLDS_CHECKED = 64


@dataclasses.dataclass(frozen=True)
class Randomizer:
    env: Any
    """The innermost env, which holds the model."""
    attribute: str
    function: Callable[..., Any]

    @classmethod
    def of(cls, env: Any, function: Callable[..., Any]) -> "Randomizer":
        inner = getattr(env, "unwrapped", env)
        for name in _MODEL_ATTRIBUTES:
            if name in vars(inner):
                return cls(inner, name, function)
        raise ValueError(
            f"randomization_fn needs the env's model, but {type(inner).__name__} has no attribute "
            "_mjx_model, as Playground's envs have, or sys, as Brax's have. A wrapper must give "
            "the env inside it as `unwrapped`."
        )

    def draw(self, rng: Array) -> World:
        return {name: x[0] for name, x in self._randomize(rng[None])[1].items()}

    @contextlib.contextmanager
    def applied(self, world: World) -> Iterator[None]:
        """Gives the env a world's model. A copy would not do: an env may hold its bound methods."""
        # For what the function changes in all worlds alike. The compiler drops the rest.
        shared, _ = self._randomize(jnp.zeros((1, 2), jnp.uint32))
        model = jax.tree.map_with_path(lambda path, x: world.get(_name(path), x), shared)
        nominal = getattr(self.env, self.attribute)
        vars(self.env)[self.attribute] = model
        try:
            yield
        finally:
            vars(self.env)[self.attribute] = nominal

    def check(self) -> None:
        """Refuses a function whose worlds differ within a batch, but not from key to key."""

        def is_stuck(together: Array, alone: Array) -> Array:
            return ((together != together[0]).any(0) & (alone == alone[0]).all(0)).any()

        def find_stuck() -> dict[str, Array]:
            keys = jax.random.bits(jax.random.key(0), (_WORLDS_CHECKED, 2), jnp.uint32)
            return jax.tree.map(is_stuck, self._randomize(keys)[1], jax.vmap(self.draw)(keys))

        if stuck := [name for name, x in jax.jit(find_stuck)().items() if x]:
            raise ValueError(
                f"randomization_fn does not draw {', '.join(stuck)} from each world's own key, so "
                "all episodes would get the same. Draw it with jax.random, under jax.vmap over rng."
            )

    def _randomize(self, keys: Array) -> tuple[Any, World]:
        """Returns the function's model, and its batched fields as `[keys, ...]`."""
        nominal = getattr(self.env, self.attribute)
        result = (
            self.function(nominal, rng=keys) if self._names_rng else self.function(nominal, keys)
        )
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError(
                f"randomization_fn gave a {type(result).__name__}, but must give (model, in_axes)."
            )
        model, in_axes = result
        fields, before = _fields(model), _fields(nominal)
        axes = _fields(jax.tree.broadcast(in_axes, model, is_leaf=lambda x: x is None))
        batched = {}
        for name, x in fields.items():
            if (axis := axes.get(name)) is None:
                if jnp.ndim(x) > jnp.ndim(before.get(name, x)):
                    raise ValueError(f"randomization_fn gave {name} an axis that in_axes lacks.")
                continue
            batched[name] = jnp.moveaxis(x, axis, 0) if jnp.ndim(x) else x
            if jnp.shape(batched[name])[:1] != keys.shape[:1]:
                raise ValueError(
                    f"randomization_fn gave {name} the shape {jnp.shape(x)}, but its axis "
                    f"{axis} must have an entry for each key in rng, which has {len(keys)}."
                )
        if not batched:
            raise ValueError("randomization_fn gave in_axes without an axis, so nothing is random.")
        return model, batched

    @property
    def _names_rng(self) -> bool:
        """Brax passes the keys as `rng=`, which a partial's other arguments may stand before."""
        return "rng" in inspect.signature(self.function).parameters


def _fields(model: Any) -> dict[str, Any]:
    return {_name(path): x for path, x in jax.tree.leaves_with_path(model)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
