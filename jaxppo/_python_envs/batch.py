"""The interface of a batch of Python envs, a batch made from a list, and a loop that plays one."""

import abc
import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np

from jaxppo._python_envs import api_checks, attributes, faults, spaces
from jaxppo._python_envs.episodes import EpisodeEnd, FirstEpisodes, Outcome, episode_counter_of
from jaxppo._python_envs.faults import EnvFault
from jaxppo._python_envs.infos import InfoReader, columns
from jaxppo._python_envs.multi_agent import MultiAgentSpec
from jaxppo._python_envs.readers import read_ends, read_rewards, stack_masks
from jaxppo._store import declarations


class PolicyInput(NamedTuple):
    """The observations of a batch of envs, and the action masks that came with them."""

    observation: Any
    action_mask: np.ndarray | None


class PythonEnvs(abc.ABC):
    """Envs that start a new episode by themselves when one ends."""

    count: int
    """The number of rows: one for each env, or for each of its agents."""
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
    steps_in_background: bool = False
    """Whether `begin_step` sets other threads to work."""
    failure: BaseException | None = None
    """What a step has raised, if nobody was there to hear of it. The envs are of no more use."""
    _info_reader: InfoReader | None = None
    _sub_envs: Sequence[Any] = ()
    """The envs, if they are separate objects in this process."""

    @property
    def num_agents(self) -> int:
        """The number of rows of one env: one for each of its agents."""
        return len(self.agent_spec.agents) if self.agent_spec else 1

    @abc.abstractmethod
    def reset(self, seeds: Sequence[int]) -> PolicyInput:
        """Starts a new episode in every env. There is a seed for each row."""

    @abc.abstractmethod
    def step(self, actions: Any) -> tuple[PolicyInput, Outcome]:
        """Steps every env with a batch of actions, as `spaces.as_actions` gives them."""

    def begin_step(self, actions: Any) -> None:  # noqa: B027
        """Starts what the next `step` finishes, which must get the same actions."""

    def halves(self) -> "list[EnvGroup] | None":
        """Returns two batches that are reset and stepped in place of this one, if there can be.

        Together they do what this one would. All else, such as `set` and `close`, is left to it.
        """
        return None

    def check_alive(self) -> None:
        if self.failure:
            raise self.failure

    def close(self) -> None:  # noqa: B027
        """Closes the envs that jaxppo has made. A user's vector env or pool stays open."""

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that speeds up many steps with none of the user's code between them."""
        return contextlib.nullcontext()

    def gather_info(self, names: Collection[str] | None) -> None:
        """Chooses the names in `Outcome.info`, which at first are none. None: all numbers."""
        self._info_reader = InfoReader(names) if names is None or names else None

    def stagger(self, lengths: Sequence[int]) -> None:
        """Truncates each env's first episode after a reset, at the length given for its rows."""
        raise self._out_of_reach("stagger_steps")

    def call_with_envs(
        self, function: Callable[[Any, Any], Any], values: Sequence[Any]
    ) -> list[Any]:
        """Returns `function(value, env)` for each row, called in the process of its env."""
        if self.agent_spec or not self._sub_envs:
            raise self._out_of_reach("the expert's env")
        return list(map(function, values, self._sub_envs))

    def get(self, name: str) -> list[Any]:
        """Returns each env's attribute, from the outermost wrapper that has it."""
        return [env.get_wrapper_attr(name) for env in self._envs_with(name)]

    def set(self, name: str, value: Any) -> None:
        """Gives an attribute that exists the same value in every env."""
        for env in self._envs_with(name):
            env.set_wrapper_attr(name, attributes.own_copy(value))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls each env's method with the same arguments, and returns the results."""
        attributes.check_call(name)
        methods = self.get(name)
        if not all(map(callable, methods)):
            raise TypeError(f"The env's {name!r} is not a method. Read it with get({name!r}).")
        return [x(*attributes.own_copy(args), **attributes.own_copy(kwargs)) for x in methods]

    def _envs_with(self, name: str) -> Sequence[Any]:
        if not self._sub_envs:
            raise self._out_of_reach(name)
        for env in self._sub_envs:
            if not env.has_wrapper_attr(name):
                raise attributes.missing(env, name)
        return self._sub_envs

    def _out_of_reach(self, name: str) -> TypeError:
        return TypeError(
            f"{name!r} cannot be reached: these envs ({self.description}) are not separate Python "
            "objects. Give env as a function that makes one Gymnasium env."
        )


class EnvGroup(NamedTuple):
    envs: PythonEnvs
    rows: np.ndarray
    """Its rows' places in the whole batch."""


def half_rows(envs: int, agents: int = 1) -> list[np.ndarray]:
    """Returns the rows of the first and of the second half of so many envs."""
    return np.split(np.arange(envs * agents), [envs // 2 * agents])


class ListedEnvs(PythonEnvs):
    """Separate envs in this process."""

    _first_episodes = FirstEpisodes()

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"{self.library}, in this process"

    def close(self) -> None:
        for env in self._sub_envs:
            env.close()

    def stagger(self, lengths: Sequence[int]) -> None:
        self._first_episodes = FirstEpisodes(lengths[:: self.num_agents])

    def halves(self) -> list[EnvGroup] | None:
        if len(self._sub_envs) < 2:
            return None
        halves, agents = [], self.num_agents
        for rows in half_rows(len(self._sub_envs), agents):
            half = copy.copy(self)
            half._sub_envs = [self._sub_envs[row // agents] for row in rows[::agents]]
            half.count = len(rows)
            halves.append(EnvGroup(half, rows))
        return halves


class EnvList(ListedEnvs):
    """Gymnasium envs, stepped in turn.

    Unlike `SyncVectorEnv` it does not merge the envs' info dicts, which is slow.
    """

    def __init__(self, envs: Sequence[Any]) -> None:
        self._sub_envs = list(map(_checked, envs))
        self.first = first = envs[0]
        self.observation_space, self.action_space = first.observation_space, first.action_space
        spaces.check_supported(self.observation_space, self.action_space)
        self.count, self.name = len(envs), name_of(first)
        self.declared = declarations.shared_entries(first, envs[-1])
        self._has_mask_method = first.has_wrapper_attr("action_masks")
        self._acted = np.ones(self.count, bool)
        self._counter = episode_counter_of(first.has_wrapper_attr)
        self._has_stepped = False

    def reset(self, seeds: Sequence[int]) -> PolicyInput:
        results = [api_checks.reset(x, seed) for x, seed in zip(self._sub_envs, seeds, strict=True)]
        observations, infos = zip(*results, strict=True)
        view = PolicyInput(spaces.stack(self.observation_space, observations), self._masks(infos))
        self.unknown_keys = spaces.unknown_keys(self.observation_space, observations[0])
        return view

    def step(self, actions: Any) -> tuple[PolicyInput, Outcome]:
        results, numbers = self._step_each(spaces.unstack(self.action_space, actions, self.count))
        observations, rewards, terminated, truncated, infos = _columns(results)
        # Copied before any reset, because an env may reuse its observation's memory.
        shown = true_next = spaces.stack(self.observation_space, observations)
        reward = read_rewards(rewards, self.count)
        ends = read_ends(terminated, truncated, self.count)
        staggered = None
        if self._first_episodes.pending:
            staggered = self._first_episodes.truncate(ends[0] | ends[1])
            ends = ends[0], ends[1] | staggered
        ended, endings = (ends[0] | ends[1]).nonzero()[0].tolist(), dict[int, EpisodeEnd | None]()
        for index in ended:
            env, ending = self._sub_envs[index], EpisodeEnd.of(infos[index])
            observations[index], infos[index] = api_checks.check_reset(env.reset())
            if staggered is not None and staggered[index]:
                endings[index] = None
            elif ending.totals or not (self._counter and env.get_wrapper_attr(self._counter)):
                endings[index] = ending
        if ended:
            shown = spaces.stack(self.observation_space, observations)
        info = columns(numbers) if numbers else {}
        outcome = Outcome(true_next, reward, *ends, self._acted[: self.count], endings, info)
        return PolicyInput(shown, self._masks(infos)), outcome

    def _step_each(self, actions: Sequence[Any]) -> tuple[list[Any], list[dict[str, float]]]:
        """Returns each env's result, and the numbers that are gathered from its info."""
        results, numbers = [], []
        for env, action in zip(self._sub_envs, actions, strict=True):
            try:
                results.append(result := env.step(action))
            except ValueError as error:
                if not self._has_stepped and isinstance(env, gymnasium.Wrapper):
                    api_checks.add_hint(error, api_checks.STEP_HINT)
                raise
            if self._info_reader:  # At once, because envs may all write into one dict.
                numbers.append(self._info_reader.of_one(api_checks.check_step(result)[4]))
        self._has_stepped = True
        return results, numbers

    def _masks(self, infos: Sequence[dict[str, Any]]) -> np.ndarray | None:
        if self._has_mask_method:
            return stack_masks([env.get_wrapper_attr("action_masks")() for env in self._sub_envs])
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
        cause = api_checks.other_api(env) or (
            f"a {type(env).__name__}, not one gymnasium.Env. Derive its class from gymnasium.Env, "
            "or, with workers=0, return a vector env or a JAX env"
        )
        raise ValueError(f"The env function returned {cause}.")
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise ValueError(f"The env {name_of(env)} has no {name}. Set it in __init__.")
    return env


def _columns(results: list[Any]) -> list[Any]:
    try:
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
    except (TypeError, ValueError):
        for result in results:
            api_checks.check_step(result)
        raise
    return [list(observations), rewards, terminated, truncated, list(infos)]


Actor: TypeAlias = Callable[[PolicyInput, Any, np.ndarray], tuple[Any, Any]]
"""Maps observations, a memory (None at first) and the rows that ended to actions and a memory."""


class Transition(NamedTuple):
    view: PolicyInput
    action: Any
    """As the actor gave it."""
    outcome: Outcome
    ended: np.ndarray
    """True where the next observation starts an episode. As in training, a lost life counts."""


def transitions(
    envs: PythonEnvs, act: Actor, action_space: gymnasium.Space, seeds: Sequence[int]
) -> Iterator[Transition]:
    """Resets the envs and yields their steps without end. `action_space` is the actor's."""
    view, memory, ended = envs.reset(seeds), None, np.zeros(envs.count, bool)
    while True:
        action, memory = act(view, memory, ended)
        after, outcome = envs.step(spaces.as_actions(action_space, action))
        ended = outcome.terminated | outcome.truncated
        if not envs.agent_spec:  # An absent agent may come back.
            ended |= ~outcome.mask
        yield Transition(view, action, outcome, ended)
        view = after
