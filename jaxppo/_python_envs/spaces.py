"""Walks, checks and stores Gymnasium spaces."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxppo._python_envs.api_checks import imported
from jaxppo._python_envs.faults import EnvFault, shown

Leaf = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_UNSUPPORTED = (
    "which is not supported. Use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, alone or "
    "in a Dict or Tuple."
)
_MOST_CHOICES = 2**24
MASK_KEY = "action_mask"


def map_leaves(function: Callable[..., Any], space: spaces.Space, *values: Any) -> Any:
    """Calls `function(leaf_space, *leaf_values)` through any nesting of Dict and Tuple."""
    return map_parts(lambda _, *rest: function(*rest), space, *values)


def map_parts(
    function: Callable[..., Any], space: spaces.Space, *values: Any, name: str = "observation"
) -> Any:
    """Maps as `map_leaves` does, passing first each leaf's name, as in `observation['arm'][0]`."""
    if isinstance(space, spaces.Box):  # Dict and Tuple are abstract classes, and slow to test for.
        return function(name, space, *values)
    if isinstance(space, spaces.Dict):
        for value in values:
            if not (hasattr(value, "keys") and all(key in value for key in space)):
                found = list(value.keys()) if hasattr(value, "keys") else type(value).__name__
                raise EnvFault(f"the {name} needs the keys {list(space)}, but is {found}.")
        return {
            key: map_parts(function, part, *(x[key] for x in values), name=f"{name}[{key!r}]")
            for key, part in space.spaces.items()
        }
    if isinstance(space, spaces.Tuple):
        for value in values:
            if hasattr(value, "keys") or not hasattr(value, "__len__") or len(value) != len(space):
                raise EnvFault(f"the {name} needs {len(space)} parts, but is {shown(value)}.")
        return tuple(
            map_parts(function, *parts, name=f"{name}[{index}]")
            for index, parts in enumerate(zip(space.spaces, *values, strict=True))
        )
    return function(name, space, *values)


def unknown_keys(space: spaces.Space, value: Any, name: str = "observation") -> list[str]:
    """Names the parts of an observation that its space does not have, and so nothing reads."""
    if isinstance(space, spaces.Tuple):
        parts: Any = dict(enumerate(space.spaces))
    elif isinstance(space, spaces.Dict):
        parts = space.spaces
    else:
        return []
    own = [f"{name}[{key!r}]" for key in getattr(value, "keys", tuple)() if key not in parts]
    inner = (unknown_keys(part, value[key], f"{name}[{key!r}]") for key, part in parts.items())
    return own + [key for keys in inner for key in keys]


def leaves(space: spaces.Space) -> Iterator[Any]:
    found: list[spaces.Space] = []
    map_leaves(found.append, space)
    return iter(found)


def flat(space: spaces.Space, value: Any) -> list[Any]:
    """Lists a value's arrays in the space's order."""
    if not is_nested(space):
        return [value]
    found: list[Any] = []
    map_leaves(lambda _, x: found.append(x), space, value)
    return found


def nested(space: spaces.Space, arrays: Sequence[Any]) -> Any:
    """Undoes `flat`."""
    if not is_nested(space):
        return arrays[0]
    each = iter(arrays)
    return map_leaves(lambda _: next(each), space)


def like(example: Any) -> spaces.Space:
    """Returns the widest space for arrays of the example's shapes and types."""
    if hasattr(example, "items"):
        return spaces.Dict({key: like(part) for key, part in example.items()})
    shape, dtype = np.shape(example), getattr(example, "dtype", None)
    if dtype in (np.uint8, np.bool_):
        return spaces.Box(0, 255 if dtype == np.uint8 else 1, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def mask_size(action_space: spaces.Space) -> int:
    choices = (leaf for leaf in leaves(action_space) if not isinstance(leaf, spaces.Box))
    return sum(map(spaces.flatdim, choices))


def storage_dtype(leaf: spaces.Space) -> np.dtype:
    """Returns the leaf's own type, or float32 or int32 where that is too wide for JAX."""
    dtype = np.dtype(leaf.dtype)
    if dtype.itemsize <= 4:
        return dtype
    return np.dtype(np.float32 if isinstance(leaf, spaces.Box) else np.int32)


def as_arrays(space: spaces.Space, value: Any) -> Any:
    """Copies a batch of observations into arrays, of the types that they came in."""
    return map_parts(_as_array, space, value)


def stack(space: spaces.Space, observations: Sequence[Any]) -> Any:
    """Joins observations along a new first axis, in the types that they came in."""
    if isinstance(space, spaces.Box):
        return _as_array("observation", space, observations)
    return map_parts(lambda name, leaf, *xs: _as_array(name, leaf, xs), space, *observations)


def with_rows(space: spaces.Space, batch: Any, rows: np.ndarray, replacements: Any) -> Any:
    """Returns a copy of a batch of observations, with some rows replaced."""

    def replace(name: str, leaf: Any, x: np.ndarray, new: np.ndarray) -> np.ndarray:
        if new.shape[1:] != x.shape[1:]:
            raise wrong_shape(name, leaf, new.shape[1:])
        x = x.astype(np.result_type(x, new))
        x[rows] = new
        return x

    return map_parts(replace, space, batch, as_arrays(space, replacements))


def wrong_shape(name: str, leaf: Any, shape: tuple[int, ...]) -> EnvFault:
    return EnvFault(f"the {name} has the shape {shape}; give {leaf.shape}, as {leaf} says.")


def _as_array(name: str, leaf: Any, batch: Any) -> np.ndarray:
    try:
        return np.array(batch)
    except ValueError:
        odd = next((x for x in batch if np.array(x, object).shape != leaf.shape), batch)
        if isinstance(odd, np.ndarray):
            raise wrong_shape(name, leaf, odd.shape) from None
        raise EnvFault(f"the {name} is {shown(odd)}, which does not fit {leaf}.") from None


def as_actions(space: spaces.Space, actions: Any) -> Any:
    """Copies actions into the space's own types."""
    if is_nested(space):
        return map_parts(lambda _, leaf, x: as_actions(leaf, x), space, actions, name="action")
    actions = np.array(actions, space.dtype)
    if isinstance(space, spaces.Box) and space.dtype == np.float64:
        # A bound that was rounded to float32 may lie just outside the true one.
        return actions.clip(space.low, space.high)
    return actions


def is_nested(space: spaces.Space) -> bool:
    """Says whether it is a Dict or a Tuple. Those have no dtype, and `isinstance` is slower."""
    return space.dtype is None


def take(space: spaces.Space, batch: Any, rows: Any) -> Any:
    """Indexes each array of a batch."""
    return map_leaves(lambda _, x: x[rows], space, batch) if is_nested(space) else batch[rows]


def unstack(space: spaces.Space, batch: Any, count: int) -> Any:
    """Gives a sequence of a batch's rows."""
    return [take(space, batch, row) for row in range(count)] if is_nested(space) else batch


def check_supported(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    for leaf in leaves(observation_space):
        if not isinstance(leaf, Leaf):
            advice = " Wrap the env in jaxppo.envs.MiniGrid." if is_mission(leaf) else ""
            raise ValueError(f"The observation space holds a {_kind(leaf)}, {_UNSUPPORTED}{advice}")
        _check_size("observation_space", leaf)
    _check_actions(action_space, "is")
    if all(0 in leaf.shape for leaf in leaves(action_space)):
        raise ValueError(f"The action space {action_space} is empty. Give it at least one action.")


def _check_actions(space: Any, verb: str) -> None:
    if isinstance(space, Leaf):
        return _check_size("action_space", space)
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        raise ValueError(f"The action space {verb} a {_kind(space)}, {_UNSUPPORTED}")
    if not len(space):
        raise ValueError(f"The action space {verb} an empty {_kind(space)}. Give it a part.")
    for part in space.values() if isinstance(space, spaces.Dict) else space:
        _check_actions(part, "holds")


def is_mission(space: Any) -> bool:
    return isinstance(space, imported("minigrid.core.mission.MissionSpace"))


def choice_counts(leaf: Any) -> Any:
    """Returns the number of values of a Discrete, or of each entry of a MultiDiscrete."""
    return leaf.nvec if isinstance(leaf, spaces.MultiDiscrete) else leaf.n


def _kind(space: Any) -> str:
    is_old = isinstance(space, imported("gym.Space"))
    return f"{type(space).__name__}{' of the old gym package' * is_old}"


def _check_size(field: str, leaf: Any) -> None:
    """Refuses too many choices, each of which takes an input or an output of the network."""
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        count = sum(map(int, np.ravel(choice_counts(leaf))))
        if count > _MOST_CHOICES:
            raise ValueError(
                f"The env's {field} has {count:,} choices in {leaf}; the limit is "
                f"{_MOST_CHOICES:,}. Use a Box, or several smaller choices in a MultiDiscrete."
            )


def to_json(space: Any) -> dict[str, Any]:
    match space:
        case spaces.Dict():
            return {"type": "Dict", "spaces": [[k, to_json(s)] for k, s in space.spaces.items()]}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [to_json(part) for part in space.spaces]}
        case spaces.Box():
            fields = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
        case spaces.Discrete():
            fields = {"n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            fields = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case _:
            fields = {}
    kind = next(kind for kind in Leaf.__args__ if isinstance(space, kind)).__name__
    return {"type": kind, "shape": list(space.shape), "dtype": space.dtype.name, **fields}


def from_json(stored: dict[str, Any]) -> spaces.Space:
    match stored["type"]:
        case "Dict":
            return spaces.Dict([(key, from_json(part)) for key, part in stored["spaces"]])
        case "Tuple":
            return spaces.Tuple(from_json(part) for part in stored["spaces"])
        case "Box":
            low, high = (
                np.full(stored["shape"], np.array(stored[side], object), stored["dtype"])
                for side in ("low", "high")
            )
            return spaces.Box(low, high, dtype=stored["dtype"])
        case "Discrete":
            return spaces.Discrete(stored["n"], start=stored["start"], dtype=stored["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(stored["nvec"], stored["dtype"], start=stored["start"])
        case "MultiBinary":
            shape = stored["shape"]
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    raise ValueError(f"The stored space has the unknown type {stored['type']!r}.")


def _bound_to_json(bound: np.ndarray) -> Any:
    """Returns a list, or one number if all are equal. Infinity, which JSON lacks, is a string."""
    values = np.where(np.isinf(bound), bound.astype(str).astype(object), bound.astype(object))
    return values.flat[0] if len(np.unique(bound)) == 1 else values.tolist()
