"""The envs' `info` in a trajectory, which notes the names that are read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

from jaxppo._python_envs import MOST_NAMES
from jaxppo._utils.messages import suggest
from jaxppo.types import Array

SPARE_COLUMNS = 8
_MOST_LISTED = 20


class Reads:
    """What a collector of Python envs shares with every `Info` that it makes.

    It lies in the pytree's static part, so that reads count while a program is traced. Two are
    never equal, because a program that came from JAX's cache would note nothing in the second.
    """

    def __init__(self, names: Iterable[str], has_more: bool, warn: Callable[[str, str], None]):
        self.names, self.has_more, self._warn = tuple(names), has_more, warn
        self.read: set[str] = set()
        self.closed = False
        """True once rollouts hold only the names in `read`."""
        self.spares: list[str] = []
        """The names in the spare columns: those that `get` read before any env gave them."""
        self._with_gaps: set[str] = set()

    def note(self, name: str) -> None:
        if self.closed and name not in self.read:
            raise ValueError(
                f"info[{name!r}] is no longer gathered, because nothing read it between the first "
                "rollout and the second. Read it once in the first iteration."
            )
        self.read.add(name)
        self._warn_of_gaps(name)

    def note_gaps(self, name: str) -> None:
        self._with_gaps.add(name)
        self._warn_of_gaps(name)

    def spare_column(self, name: str) -> int:
        if name not in self.spares:
            if len(self.spares) == SPARE_COLUMNS:
                raise ValueError(
                    f"info.get({name!r}) is one too many: {SPARE_COLUMNS} names may be missing "
                    "from the whole first rollout. Have the env give it at every step."
                )
            self.note(name)
            self.spares.append(name)
            self.note_gaps(name)
        return self.spares.index(name)

    def _warn_of_gaps(self, name: str) -> None:
        if name in self.read and name in self._with_gaps:
            unseen = "" if name in self.names else f" {_what_was_given(name, self.names)}"
            self._warn(
                f"gaps in info {name}",
                f"info[{name!r}] is missing or not finite at some steps, and counts as 0 there. "
                f"Give it at every step to say what is meant.{unseen}",
            )


@jax.tree_util.register_pytree_with_keys_class
class Info(Mapping[str, Array]):
    """The numbers in the envs' `info` after each step, each as float32 `[rows, time]`.

    Args:
        arrays: the numbers, by name.
        spare: `[rows, time, SPARE_COLUMNS]`. A name that comes late takes a column, so that the
            pytree keeps its structure and nothing compiles again.
        reads: None for a JAX env, where the compiler drops what is not read.
    """

    def __init__(
        self, arrays: Mapping[str, Array], spare: Any = None, reads: Reads | None = None
    ) -> None:
        self._arrays, self._spare, self._reads = arrays, spare, reads

    def __getitem__(self, name: str) -> Array:
        reads = self._reads
        if name in self._arrays:
            if reads:
                reads.note(name)
            return self._arrays[name]
        if reads and name in reads.spares:
            return self.get(name)
        advice = ""
        if reads and reads.has_more:
            advice = f" Only the first {MOST_NAMES} names are kept; give this one earlier."
        elif reads:
            advice = f" If it comes only at some steps, read it as info.get({name!r})."
        given = _what_was_given(name, self._arrays)
        raise KeyError(f"The env's info has no number {name!r}. {given}{advice}")

    def get(self, name: str, default: Any = None) -> Any:
        """For a Python env, a name that has not come yet may still come: it is 0 until then."""
        if self._reads is None:
            return self._arrays.get(name, default)
        if not (default is None or (isinstance(default, int | float) and default == 0)):
            raise ValueError(
                f"The default of info.get({name!r}) is {default!r}, but a step that lacks a name "
                "counts as 0. Give 0.0, or have the env give the name at every step."
            )
        if name in self._arrays or self._reads.has_more:
            return self[name]
        return self._spare[..., self._reads.spare_column(name)]

    def __iter__(self) -> Iterator[str]:
        if self._reads and not self._reads.closed:
            self._reads.read.update(self._arrays)
        return iter(self._arrays)

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Info({list(self._arrays)})"

    def tree_flatten(self) -> tuple[Any, Any]:
        return (*self._arrays.values(), self._spare), (tuple(self._arrays), self._reads)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children, static = self.tree_flatten()
        keys = [*map(jax.tree_util.DictKey, self._arrays), jax.tree_util.GetAttrKey("_spare")]
        return list(zip(keys, children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Info":
        (names, reads), (*arrays, spare) = static, children
        return cls(dict(zip(names, arrays, strict=True)), spare, reads)


def _what_was_given(name: str, given: Iterable[str]) -> str:
    names = sorted(map(str, given))
    if not names:
        return "It has given none."
    rest = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    nearest = suggest(str(name), names)
    hint = f" {nearest}" * nearest.endswith("?")
    return f"It has given {', '.join(names[:_MOST_LISTED])}{rest}.{hint}"
