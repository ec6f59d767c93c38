"""A batch of envs that Python steps, and the plainest such batch: a list."""

import abc
import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxppo._python_envs import attributes, faults, spaces
from jaxppo._python_envs.episodes import Ending, FirstEpisodes, Outcome, recorders_counter
from jaxppo._python_envs.faults import EnvFault
from jaxppo._python_envs.infos import InfoReader, columns
from jaxppo._python_envs.multi_agent import MultiAgentSpec
from jaxppo._python_envs.readers import read_ends, read_rewards, stack_masks
from jaxppo._store import declarations


class View(NamedTuple):
    """What a batch of envs shows the policy."""

    observation: Any
    action_mask: np.ndarray | None


class PythonEnvs(abc.ABC):
    """Envs that start a new episode by themselves when one ends."""

    count: int
    """Of rows: one for each env, or for each of its agents."""
    agent_spec: MultiAgentSpec | None = None
    """The agents of each env, if it has many."""
    library: str = "Gymnasium"
    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    description: str
    name: str = ""
    """What messages call the env."""
    declared: Mapping[str, declarations.Entry] = {}
    """What the envs were made with."""
    masked: bool = False
    """Whether the envs have given action masks beside their observations."""
    needs_mask: bool = False
    """Whether those masks are the only ones, or have forbidden what the observation's allowed."""
    unknown_keys: Sequence[str] = ()
    """The parts of the first observation that the space does not have."""
    resetting: np.ndarray | bool = False
    """True for the rows whose next action is ignored: for a reset, or for an agent's absence."""
    _info_reader: InfoReader | None = None

    @property
    def seats(self) -> int:
        """The rows of one env."""
        return len(self.agent_spec.agents) if self.agent_spec else 1

    @abc.abstractmethod
    def reset(self, seeds: Sequence[int]) -> View:
        """Takes a seed for each row."""

    @abc.abstractmethod
    def step(self, actions: Any) -> tuple[View, Outcome]:
        """Takes a batch of actions, as `spaces.as_actions` gives them."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """A context that speeds up many steps between which none of the user's code runs."""
        return contextlib.nullcontext()

    def gather_info(self, names: Collection[str] | None) -> None:
        """Chooses the names in `Outcome.info`, which at first are none. None: all numbers."""
        self._info_reader = InfoReader(names) if names is None or names else None

    def stagger(self, lengths: Sequence[int]) -> None:
        """After a reset: cuts each env's first episode at the length that its rows have here."""
        raise self._out_of_reach("stagger_steps")

    def show_to(self, function: Callable[[Any, Any], Any], values: Sequence[Any]) -> list[Any]:
        """Returns `function(value, env)` for each row, called where its env is."""
        raise self._out_of_reach("the expert's env")

    def get(self, name: str) -> list[Any]:
        """Returns each env's attribute, from the outermost wrapper that has it."""
        raise self._out_of_reach(name)

    def set(self, name: str, value: Any) -> None:
        """Gives an attribute that exists the same value in every env."""
        raise self._out_of_reach(name)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls each env's method with the same arguments, and returns the results."""
        raise self._out_of_reach(name)

    def _out_of_reach(self, name: str) -> TypeError:
        return TypeError(
            f"{name!r} cannot be reached: these envs ({self.description}) are not separate Python "
            "objects. Give env as a function that makes one Gymnasium env."
        )


class ListedEnvs(PythonEnvs):
    """Separate envs in this process."""

    _envs: Sequence[Any]
    _first_episodes = FirstEpisodes()

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"{self.library}, in this process"

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def stagger(self, lengths: Sequence[int]) -> None:
        self._first_episodes = FirstEpisodes(lengths[:: self.seats])

    def get(self, name: str) -> list[Any]:
        return attributes.get_in(self._envs, name)

    def set(self, name: str, value: Any) -> None:
        attributes.set_in(self._envs, name, value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return attributes.call_in(self._envs, name, *args, **kwargs)


class EnvList(ListedEnvs):
    """Gymnasium envs, stepped in turn.

    Unlike `SyncVectorEnv` it does not merge the envs' info dicts, which is slow.
    """

    def __init__(self, envs: Sequence[Any]) -> None:
        self._envs = list(map(_checked, envs))
        self.first = first = envs[0]
        self.observation_space, self.action_space = first.observation_space, first.action_space
        spaces.check_supported(self.observation_space, self.action_space)
        self.count, self.name = len(envs), name_of(first)
        self.declared = declarations.shared_entries(first, envs[-1])
        self._has_mask_method = first.has_wrapper_attr("action_masks")
        self._acted = np.ones(self.count, bool)
        self._counter = recorders_counter(first.has_wrapper_attr)

    def reset(self, seeds: Sequence[int]) -> View:
        results = [_reset(env, seed=seed) for env, seed in zip(self._envs, seeds, strict=True)]
        observations, infos = zip(*results, strict=True)
        view = View(spaces.stack(self.observation_space, observations), self._masks(infos))
        self.unknown_keys = spaces.unknown_keys(self.observation_space, observations[0])
        return view

    def step(self, actions: Any) -> tuple[View, Outcome]:
        actions = spaces.unstack(self.action_space, actions, self.count)
        results, numbers = [], []
        for env, action in zip(self._envs, actions, strict=True):
            results.append(result := env.step(action))
            if self._info_reader:  # At once, because envs may all write into one dict.
                numbers.append(self._info_reader.of_one(_columns([result])[4][0]))
        observations, rewards, terminated, truncated, infos = _columns(results)
        # Copied before any reset, because an env may reuse its observation's memory.
        shown = true_next = spaces.stack(self.observation_space, observations)
        reward = read_rewards(rewards, self.count)
        ends = read_ends(terminated, truncated, self.count)
        cut = None
        if self._first_episodes.pending:
            cut = self._first_episodes.cut(ends[0] | ends[1])
            ends = ends[0], ends[1] | cut
        ended, endings = (ends[0] | ends[1]).nonzero()[0].tolist(), dict[int, Ending | None]()
        for index in ended:
            env, ending = self._envs[index], Ending.of(infos[index])
            observations[index], infos[index] = _reset(env)
            if cut is not None and cut[index]:
                endings[index] = None
            elif ending.totals or not (self._counter and env.get_wrapper_attr(self._counter)):
                endings[index] = ending
        if ended:
            shown = spaces.stack(self.observation_space, observations)
        info = columns(numbers) if numbers else {}
        outcome = Outcome(true_next, reward, *ends, self._acted, endings, info)
        return View(shown, self._masks(infos)), outcome

    def show_to(self, function: Callable[[Any, Any], Any], values: Sequence[Any]) -> list[Any]:
        return list(map(function, values, self._envs))

    def _masks(self, infos: Sequence[dict[str, Any]]) -> np.ndarray | None:
        if self._has_mask_method:
            return stack_masks([env.get_wrapper_attr("action_masks")() for env in self._envs])
        try:
            masks = [info["action_mask"] for info in infos if "action_mask" in info]
        except TypeError:
            odd = next(info for info in infos if not isinstance(info, Mapping))
            raise EnvFault(f"the info is {faults.shown(odd)}, not a dict. Give {{}}.") from None
        if 0 < len(masks) < self.count:
            raise EnvFault(faults.MISSING_MASK)
        return stack_masks(masks) if masks else None


def name_of(env: Any) -> str:
    return getattr(env.unwrapped.spec, "id", type(env.unwrapped).__name__)


def _checked(env: Any) -> gymnasium.Env:
    if not isinstance(env, gymnasium.Env):
        cause = faults.other_api(env) or (
            f"a {type(env).__name__}, not one gymnasium.Env. Derive its class from gymnasium.Env, "
            "or, with workers=0, return a vector env or a JAX env"
        )
        raise ValueError(f"The env function returned {cause}.")
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise ValueError(f"The env {name_of(env)} has no {name}. Set it in __init__.")
    return env


def _reset(env: gymnasium.Env, **arguments: Any) -> tuple[Any, Any]:
    result: Any = env.reset(**arguments)
    if not (isinstance(result, tuple | list) and len(result) == 2 and hasattr(result[1], "keys")):
        raise EnvFault(faults.RESET_HAS_TWO)
    return result[0], result[1]


def _columns(results: list[Any]) -> list[Any]:
    try:
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        return [list(observations), rewards, terminated, truncated, list(infos)]
    except (TypeError, ValueError):
        pass
    odd = next(x for x in results if not (isinstance(x, tuple | list) and len(x) == 5))
    found = f"{len(odd)} values" if isinstance(odd, tuple | list) else faults.shown(odd)
    raise EnvFault(f"step returned {found}, but {faults.STEP_HAS_FIVE}")
