"""rsl_rl's `VecEnv`, which Isaac Lab, mjlab and MuJoCo Playground give."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict

from jaxppo._python_envs import (
    EnvFault,
    EpisodeEnd,
    Outcome,
    PolicyInput,
    PythonEnvs,
    attributes,
    faults,
    spaces,
)
from jaxppo._utils.cache_scope import uncached
from jaxppo._utils.messages import shown
from jaxppo.envs._protocol import attribute_of
from jaxppo.envs._tensors import Tensors, is_tensor, without_gradients
from jaxppo.types import Tree

_INTERFACE = "get_observations", "step", "num_envs", "num_actions"
# The names that rsl_rl itself takes for the actor's group and the critic's, if it is told none.
_ACTORS, _CRITIC = ("actor", "policy"), "critic"
_RESULTS = "reward", "dones", "time_outs"
_last_begun = weakref.WeakValueDictionary[int, "RslRlEnvs"]()
"""Who last started episodes in each simulator, by the simulator's id."""


def is_vec_env(env: Any) -> bool:
    return not isinstance(env, type) and all(hasattr(env, name) for name in _INTERFACE)


def vec_env_in(env: Any) -> Any:
    """Returns the `VecEnv` that a user gave, with or without `RslRl` around it, or else None."""
    return env.env if isinstance(env, RslRl) else env if is_vec_env(env) else None


def refuse_unwrapped(env: Any) -> None:
    """Refuses a simulator's own env, whose step has Gymnasium's form but is for a whole batch."""
    if hasattr(getattr(env, "unwrapped", None), "episode_length_buf") and not is_vec_env(env):
        raise ValueError(
            f"The env is a {type(env.unwrapped).__name__}, a batch of a simulator's envs. Wrap it "
            "as for rsl_rl, in that simulator's RslRlVecEnvWrapper."
        )


@dataclasses.dataclass(frozen=True)
class RslRl:
    """An rsl_rl `VecEnv`, and which of its observation groups feed the actor and the critic.

    An env needs no such wrapper if it has one group, or `critic` beside `actor` or `policy`.

    Args:
        env: the `VecEnv`.
        obs_groups: as in rsl_rl's config, `{"actor": [...], "critic": [...]}`. The critic also
            sees the actor's groups. Any other group is not read.
    """

    env: Any
    obs_groups: Mapping[str, Sequence[str]] | None = None

    def __post_init__(self) -> None:
        if not is_vec_env(self.env):
            refuse_unwrapped(self.env)
            raise ValueError(
                f"RslRl's env is {shown(self.env)}, but must be an rsl_rl VecEnv, with "
                f"{', '.join(_INTERFACE)}."
            )
        groups = self.obs_groups
        if groups is not None and not (
            isinstance(groups, Mapping)
            and set(groups) - {_CRITIC} in [{name} for name in _ACTORS]
            and all(isinstance(x, list | tuple) and x for x in groups.values())
        ):
            raise ValueError(
                f"obs_groups is {shown(groups)}, but must list the groups of the actor, and may "
                'list the critic\'s: {"actor": ["policy"], "critic": ["policy", "privileged"]}.'
            )


class Packed(NamedTuple):
    """A copy of all that a step gave, in few arrays, because each costs time to pass on."""

    numbers: Any
    """float32 `[rows, ..., n]`: the observation, and then the reward, `dones` and `time_outs`."""
    pixels: Any = None
    """uint8 `[rows, ..., n]`, if the observation has such a part."""

    def map(self, function: Callable[[Any], Any]) -> "Packed":
        return Packed(
            function(self.numbers), None if self.pixels is None else function(self.pixels)
        )

    def observation(self, space: Dict) -> Tree:
        """Unpacks JAX or NumPy arrays, as the next two do."""
        used = [0, 0]

        def take(leaf: Box) -> Any:
            index = int(leaf.dtype == np.uint8)
            start, used[index] = used[index], used[index] + math.prod(leaf.shape)
            part = self[index][..., start : used[index]]
            return part.reshape(*part.shape[:-1], *leaf.shape)

        return spaces.nested(space, [take(leaf) for leaf in spaces.leaves(space)])

    @property
    def reward(self) -> Any:
        return self.numbers[..., -3]

    @property
    def ends(self) -> tuple[Any, Any]:
        """`terminated` and `truncated`. An env may leave `time_outs` set from an earlier step."""
        done, timed_out = self.numbers[..., -2] != 0, self.numbers[..., -1] != 0
        return done & ~timed_out, done & timed_out


class Stepped(NamedTuple):
    packed: Packed
    """Where an episode has ended, its observation is the first of the next one."""
    final: Packed | None
    """The last observations of those episodes, if the env gives them."""
    log: Mapping[Any, Any]


class RslRlEnvs(PythonEnvs):
    """An open `VecEnv`. `begin` and `advance` leave tensors where they are, for training.

    `reset` and `step` give NumPy arrays, as those of any Python env do.
    """

    library = "rsl_rl"

    def __init__(self, source: RslRl, name: str) -> None:
        self._env, self._obs_groups, self.name = source.env, source.obs_groups, name
        self.simulator = getattr(self._env, "unwrapped", self._env)
        self.count = int(self._env.num_envs)
        self.action_space = Box(-np.inf, np.inf, (int(self._env.num_actions),), np.float32)
        with faults.naming(name):
            given = _call(self._env.get_observations)
            self._groups = self._space_of(given)
        self.observation_space: Dict = self._groups
        if self._obs_groups:
            self._keep(group for groups in self._obs_groups.values() for group in groups)
        self.tensors = Tensors(self._parts(given)[0])
        self.description = f"rsl_rl VecEnv on {self.tensors.device}"
        self._zeros = self.tensors.copy(np.zeros((self.count, 1), np.float32))

    def critic_only_keys(self, declared: Sequence[str]) -> tuple[str, ...]:
        """Returns the groups to hide from the actor, given those that the config declares."""
        groups = set(self.observation_space)
        if self._obs_groups:
            actors = next(self._obs_groups[name] for name in _ACTORS if name in self._obs_groups)
            return tuple(sorted(groups - set(actors) | set(declared)))
        if len(groups) == 1:
            return tuple(declared)
        if declared or groups - {_CRITIC} in [{name} for name in _ACTORS]:
            return tuple(sorted(groups & {_CRITIC} | set(declared)))
        raise ValueError(
            f"{self.name} has the observation groups {sorted(groups)}. Say which of them the "
            "actor may see, as in rsl_rl's config: env=jaxppo.envs.RslRl(vec_env, "
            'obs_groups={"actor": [...], "critic": [...]}). Or name those that it may not see in '
            "critic_only_keys."
        )

    def observe_as(self, space: Any) -> None:
        """Reads only the groups of an agent's observation space, if the env has them all."""
        if isinstance(space, Dict) and set(space) <= set(self._groups):
            self._keep(space)

    @property
    def has_clock(self) -> bool:
        """Whether the env shows how long its episodes are and may be, as `shorten` needs."""
        return all(hasattr(self._env, x) for x in ("episode_length_buf", "max_episode_length"))

    @property
    def is_interrupted(self) -> bool:
        """Whether others have since begun episodes in the simulator, as `evaluate` does."""
        return _last_begun.get(id(self.simulator)) is not self

    def under_way(self) -> np.ndarray:
        """True for each env that is, or may be, past the start of an episode."""
        lengths = getattr(self._env, "episode_length_buf", None)
        return np.ones(self.count, bool) if lengths is None else np.array(lengths.tolist()) > 0

    def begin(self, seed: int, reset: bool) -> tuple[Packed, np.ndarray]:
        """Seeds the env. Returns its observations, and which envs are in the midst of an episode.

        rsl_rl asks an env for neither `seed` nor `reset`, so each is called only if it is there.
        """
        _last_begun[id(self.simulator)] = self
        if callable(getattr(self._env, "seed", None)):
            _call(self._env.seed, seed)
        if reset := reset and callable(getattr(self._env, "reset", None)):
            _call(self._env.reset)
        with faults.naming(self.name), without_gradients():
            packed = self._pack(_call(self._env.get_observations))
        return packed, np.zeros(self.count, bool) if reset else self.under_way()

    def shorten(self, lengths: np.ndarray) -> np.ndarray:
        """Moves the envs' clocks on, so that they time out after `lengths` steps at the latest."""
        clock, limit = self._env.episode_length_buf, self.max_episode_length
        lengths = np.minimum(lengths, limit)
        self._env.episode_length_buf = self.tensors.copy(limit - lengths, clock.dtype)
        return np.where(lengths < limit, lengths, np.inf)

    @property
    def max_episode_length(self) -> np.ndarray:
        limit = self._env.max_episode_length
        return np.array(limit.tolist() if is_tensor(limit) else limit).astype(int)

    def advance(self, actions: Any) -> Stepped:
        """Steps the env with its own kind of tensor. Call it `without_gradients`."""
        results = uncached(self._env.step)(actions)
        try:
            if not (isinstance(results, tuple | list) and len(results) == 4):
                raise EnvFault("step must return observations, rewards, dones and extras.")
            observation, reward, dones, extras = results
            if not isinstance(extras, Mapping):
                raise EnvFault(f"the extras are {faults.shown(extras)}, not a dict.")
            packed = self._pack(observation, reward, dones, extras.get("time_outs"))
            final = extras.get("final_obs")
            log = extras.get("episode", extras.get("log", {}))  # rsl_rl reads either.
            if not hasattr(log, "items"):
                raise EnvFault(f"the log is {faults.shown(log)}, not a dict.")
            return Stepped(packed, None if final is None else self._pack(final), log)
        except EnvFault:
            with faults.naming(self.name):  # Entering it at every step would cost time.
                raise

    def reset(self, seeds: Sequence[int]) -> PolicyInput:
        packed, self._partial = self.begin(seeds[0], reset=True)
        self._observation = self._to_host(packed).observation(self.observation_space)
        return PolicyInput(self._observation, None)

    def step(self, actions: Any) -> tuple[PolicyInput, Outcome]:
        with without_gradients():
            stepped = self.advance(self.tensors.copy(actions))
        packed, space = self._to_host(stepped.packed), self.observation_space
        ended, whole = np.logical_or(*packed.ends), ~self._partial
        last = self._to_host(stepped.final).observation(space) if stepped.final else None
        before, self._observation = self._observation, packed.observation(space)
        rows, self._partial = np.flatnonzero(ended), self._partial & ~ended
        finals = spaces.take(space, last or before, rows)
        true_next = spaces.with_rows(space, self._observation, rows, finals)
        endings = {row: EpisodeEnd({}) if whole[row] else None for row in rows.tolist()}
        outcome = Outcome(true_next, packed.reward, *packed.ends, whole, endings)
        return PolicyInput(self._observation, None), outcome

    def get(self, name: str) -> list[Any]:
        return [attribute_of(self._env, name)]

    def set(self, name: str, value: Any) -> None:
        self.get(name)
        owner, _, last = name.rpartition(".")
        setattr(attribute_of(self._env, owner) if owner else self._env, last, value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        attributes.check_call(name.rpartition(".")[2])
        return [_call(attribute_of(self._env, name), *args, **kwargs)]

    def _keep(self, groups: Iterable[str]) -> None:
        kept = sorted(set(groups))
        if missing := [name for name in kept if name not in self._groups.spaces]:
            raise ValueError(
                f"obs_groups names {missing}, but {self.name} has the groups {list(self._groups)}."
            )
        self.observation_space = Dict({name: self._groups[name] for name in kept})

    def _space_of(self, given: Any, name: str = "") -> Any:
        if hasattr(given, "keys") and (keys := sorted(given.keys())):
            return Dict({key: self._space_of(given[key], f"{name}[{key!r}]") for key in keys})
        if not name:
            raise EnvFault(
                f"get_observations gave a {type(given).__name__}, but must give a TensorDict or a "
                "dict with a tensor for each observation group, as for rsl_rl 3.0 and later."
            )
        if not (is_tensor(given) and given.ndim and given.shape[0] == self.count):
            raise _misfit(f"observation{name}", given, f"({self.count}, ...)")
        if str(given.dtype).endswith("uint8"):
            return Box(0, 255, tuple(given.shape[1:]), np.uint8)
        return Box(-np.inf, np.inf, tuple(given.shape[1:]), np.float32)

    def _parts(self, given: Any, space: Any = None, name: str = "observation") -> list[Any]:
        """Returns an observation's tensors, in the order of the space's leaves."""
        space = self.observation_space if space is None else space
        if isinstance(space, Box):
            if not is_tensor(given) or given.shape != (self.count, *space.shape):
                raise _misfit(name, given, (self.count, *space.shape))
            return [given]
        parts = []
        for key, inner in space.spaces.items():
            try:
                part = given[key]
            except (LookupError, TypeError):
                raise EnvFault(f"the {name} lacks {key!r}, which the first one had.") from None
            parts += self._parts(part, inner, f"{name}[{key!r}]")
        return parts

    def _pack(self, observation: Any, *results: Any) -> Packed:
        library, numbers, pixels = self.tensors.library, list[Any](), list[Any]()
        leaves = spaces.leaves(self.observation_space)
        for leaf, x in zip(leaves, self._parts(observation), strict=True):
            (pixels if leaf.dtype == np.uint8 else numbers).append(x)
        for name, x in zip(_RESULTS, results or (self._zeros,) * 3, strict=True):
            x = self._zeros if x is None and name == "time_outs" else x
            if not is_tensor(x) or x.shape not in ((self.count,), (self.count, 1)):
                raise _misfit(name, x, (self.count,))
            numbers.append(x)
        return Packed(
            self.tensors.joined(numbers, library.float32),
            self.tensors.joined(pixels, library.uint8) if pixels else None,
        )

    def _to_host(self, packed: Packed) -> Packed:
        with faults.naming(self.name):
            return packed.map(lambda x: np.array(self.tensors.to_jax(x)))


def _call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with without_gradients():
        return uncached(method)(*args, **kwargs)


def _misfit(name: str, given: Any, shape: Any) -> EnvFault:
    found = f"has the shape {tuple(given.shape)}" if is_tensor(given) else f"is {shown(given)}"
    return EnvFault(f"the {name} {found}, but must be a tensor of the shape {shape}.")
