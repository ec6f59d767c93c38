"""The settings of a run on an env."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import VectorEnv
from jax.sharding import Mesh

from jaxppo import _backend, _compiler, _processes, _sharding, losses
from jaxppo._evaluation import MOST_EPISODES, Scores, Trial, open_evaluator
from jaxppo._fields import NON_NEGATIVE, POSITIVE, Limit, setting
from jaxppo._host import spaces
from jaxppo._host.batch import HostEnvs
from jaxppo._host.door import Door
from jaxppo._imitation import demonstrations, expert, fit
from jaxppo._imitation.reference import WithReference
from jaxppo._imitation.settings import Imitation
from jaxppo._settings import Settings
from jaxppo._task import Guess, Pretrain, Shapes, Task, Weights
from jaxppo._warn import Once
from jaxppo.agent import Agent
from jaxppo.distributions import MAX_LOG_STD, MIN_LOG_STD
from jaxppo.envs._open import check_env, describe, door_for, open_env
from jaxppo.envs._protocol import Env
from jaxppo.networks._actions import HugeBounds
from jaxppo.networks._policy import ActorCritic, Blueprint
from jaxppo.networks._specs import MLP, Network, Recurrent
from jaxppo.rollout import _suspects
from jaxppo.rollout._assemble import trajectory_shapes
from jaxppo.rollout._compiled import MOST_ENDS, CompiledCollector
from jaxppo.rollout._host import HostCollector
from jaxppo.rollout._restarts import Spares
from jaxppo.types import Array, Collector, Metrics, Variables

__all__ = ["Config"]

_DEFAULT_ENVS = 8
_MOST_STEPS = 1_000_000_000  # In one rollout. Each takes two keys, and int32 numbers those.
# The same in every run, so that runs are compared on the same episodes.
_EVAL_SEED = 2**31
_LOG_STD = Limit(f"from {MIN_LOG_STD} to {MAX_LOG_STD}", lambda x: MIN_LOG_STD <= x <= MAX_LOG_STD)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """What `train` needs to learn a policy for an env. It is checked as soon as it is made."""

    env: str | Any = setting(
        dataclasses.MISSING,
        "A name, a JAX env, a function that makes a Gymnasium env, or a Gymnasium vector env.",
    )
    total_steps: int = setting(
        500_000, "The budget, rounded up to whole iterations.", POSITIVE, free_on_resume=True
    )
    num_envs: int | None = setting(
        None,
        "Parallel envs, over all devices. None: a vector env's own number, else 8.",
        POSITIVE,
        most=5_000_000,
    )
    rollout_steps: int = setting(
        128, "Steps in each env in each iteration.", POSITIVE, most=10_000_000
    )
    workers: int = setting(
        0,
        "Processes that share the Gymnasium envs. 0: step them here.",
        NON_NEGATIVE,
        most=4_096,
        free_on_resume=True,
    )
    normalize_observations: bool = setting(
        True, "Standardise Box observations, images apart, by running statistics."
    )
    normalize_rewards: bool = setting(
        True, "Divide rewards by the running root mean square of the discounted return."
    )

    network: Network = setting(MLP(), "A built-in network, or your own Flax module.")
    shared_trunk: bool = setting(False, "Let actor and critic share all but their last layer.")
    critic_only_keys: tuple[str, ...] = setting(
        (), "Keys of a Dict observation that the actor does not see."
    )
    initial_log_std: float = setting(
        0.0, "The first log-std of Box actions, whose bounds count as -1 and 1.", _LOG_STD
    )
    state_dependent_std: bool = setting(False, "Let the network output the log-std.")
    squash_actions: bool = setting(False, "Bound Box actions by tanh, not by clipping.")
    imitation: Imitation | None = setting(None, "Demonstrations to learn from before PPO starts.")

    eval_env: str | Any | None = setting(
        None, "The env for periodic evaluation. None: new copies of env.", free_on_resume=True
    )
    eval_episodes: int = setting(
        10, "Episodes in each evaluation.", POSITIVE, most=MOST_EPISODES, free_on_resume=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_env(self.env)
        if self.eval_env is not None:
            check_env(self.eval_env, "eval_env")
        if self.eval_every is None:
            self._refuse_unused("eval_every is None", "eval_env", "eval_episodes")
        if self.shared_trunk:
            self._refuse_unused("with shared_trunk both see the same", "critic_only_keys")
        if isinstance(self.env, VectorEnv):
            if self.num_envs not in (None, self.env.num_envs):
                raise ValueError(
                    f"num_envs is {self.num_envs}, but the vector env has {self.env.num_envs}. "
                    "Leave num_envs out."
                )
            if self.eval_every and self.eval_env in (None, self.env):
                raise ValueError(
                    "eval_every needs an eval_env of its own when env is a vector env, because "
                    "evaluating would cut the training episodes short."
                )
        if self.workers > self._rows:
            raise ValueError(f"workers is {self.workers}, but there are only {self._rows} envs.")
        if self._rows * self.rollout_steps > _MOST_STEPS:
            raise ValueError(
                f"num_envs x rollout_steps is {self._rows:,} x {self.rollout_steps:,}, but the "
                f"limit for one rollout is {_MOST_STEPS:,} steps. The run's length is total_steps."
            )
        if self._rows * self.rollout_steps == 1 and self.normalize_advantages:
            raise ValueError(
                "A rollout of one step has no advantage left after normalize_advantages. "
                "Raise num_envs or rollout_steps."
            )
        self._check_split(*self._shuffled)

    @property
    def _rows(self) -> int:
        if isinstance(self.env, VectorEnv):
            return self.env.num_envs * (self.num_processes or _processes.count())
        return self.num_envs or _DEFAULT_ENVS

    @property
    def _iterations(self) -> int:
        return -(-self.total_steps // (self._rows * self.rollout_steps))

    @property
    def _shuffled(self) -> tuple[int, str]:
        if isinstance(self.network, Recurrent):
            return self._rows, "rows (num_envs; a recurrent network learns from whole rows)"
        return self._rows * self.rollout_steps, "steps (num_envs x rollout_steps)"

    def _build_resumed(self, stored: Mapping[str, Any]) -> contextlib.AbstractContextManager[Task]:
        return self._build(stored.get("huge_bounds", False), stored.get("masked", False))

    @contextlib.contextmanager
    def _build(self, huge_bounds: bool = True, was_masked: bool = False) -> Iterator[Task]:
        mesh = _sharding.make_mesh(self.devices, self.model_shards)
        rows, time = self._rows, self.rollout_steps
        _sharding.check_rows("num_envs", rows, mesh)
        self._check_split(*self._shuffled, mesh.size)
        own_rows = rows // _processes.count()
        with contextlib.ExitStack() as stack:
            once, workers = Once(), min(self.workers, own_rows)
            env = stack.enter_context(open_env(self.env, own_rows, workers, once))
            door = door_for(self.env, env, once)
            policy = self._policy(env, huge_bounds)
            _check_huge_bounds(policy, door)
            make_agent, evaluate = functools.partial(_agent, policy, env, was_masked), None
            if self.eval_every:
                trial = Trial(self.eval_episodes, _EVAL_SEED)
                eval_env = self.env if self.eval_env is None else self.eval_env
                score = stack.enter_context(open_evaluator(policy, eval_env, trial, once))
                evaluate = functools.partial(_evaluation_metrics, score, make_agent)
            discount = self.gamma if self.normalize_rewards else None
            spares = _first_spares(env, policy, rows // mesh.size, time)
            collector, guess = self._collector(env, door, policy, mesh, spares)
            yield Task(
                learner=self._learner(policy, self._iterations, mesh.size, discount),
                collector=collector,
                guess=guess,
                mesh=mesh,
                rows=rows,
                iterations=self._iterations,
                steps_per_iteration=rows * time,
                overview={"env": describe(self.env, env), "rollout": f"{rows} envs x {time} steps"},
                stored=functools.partial(_stored, policy, env, was_masked),
                details=env.details if isinstance(env, HostEnvs) else {},
                initial_variables=jax.jit(policy.init, compiler_options=_compiler.for_one_call()),
                shapes=functools.partial(_shapes, policy, rows, time, spares),
                pretrain=_pretraining(self.imitation, policy, env) if self.imitation else None,
                inspect=functools.partial(_suspects.report, door),
                make_agent=make_agent,
                evaluate=evaluate,
            )

    def _collector(
        self,
        env: Env | HostEnvs,
        door: Door,
        policy: ActorCritic,
        mesh: Mesh,
        spares: Spares | None,
    ) -> tuple[Collector, Guess | None]:
        rows, time = self._rows, self.rollout_steps
        collector: Collector = (
            HostCollector(env, door, policy, time, mesh)
            if isinstance(env, HostEnvs)
            else CompiledCollector(
                env, door, policy, rows, time, mesh, spares.count if spares else None
            )
        )
        if self.imitation and self.imitation.kl_coef:
            collector = WithReference(collector, policy, rows)
        if spares is None:
            return collector, None

        def larger(needed: int, runs: int) -> tuple[Collector, Guess | None]:
            return self._collector(env, door, policy, mesh, spares.grown(needed, runs))

        return collector, Guess(spares.count, MOST_ENDS, larger)

    def _terms(self) -> dict[str, losses.Term]:
        weight = self.imitation.kl_coef if self.imitation else 0
        return ({"reference": losses.reference_term(weight)} if weight else {}) | super()._terms()

    def _policy(self, env: Env | HostEnvs, huge_bounds: bool) -> ActorCritic:
        if not isinstance(env.action_space, gymnasium.spaces.Box):
            gaussian = "initial_log_std", "state_dependent_std", "squash_actions"
            self._refuse_unused(f"the actions are {env.action_space}, not a Box", *gaussian)
        if self.imitation and not isinstance(env.action_space, gymnasium.spaces.MultiBinary):
            reason = f"the actions are {env.action_space}, not MultiBinary"
            self.imitation._refuse_unused(reason, "on_weight")
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Blueprint)}
        return ActorCritic(
            env.observation_space, env.action_space, Blueprint(**fields), huge_bounds
        )


def _first_spares(env: Env | HostEnvs, policy: ActorCritic, rows: int, time: int) -> Spares | None:
    if isinstance(env, HostEnvs) or not _backend.branches_on_host():
        return None
    return Spares.first(env, rows, time) if _backend.straight_line(_variables(policy)) else None


def _variables(policy: ActorCritic) -> Variables:
    return jax.eval_shape(lambda: policy.init(jax.random.key(0)))


def _shapes(policy: ActorCritic, rows: int, time: int, spares: Spares | None) -> Shapes:
    variables = _variables(policy)
    others = {"spare starts of episodes": spares.count * spares.bytes_each} if spares else {}
    return Shapes(variables, trajectory_shapes(policy, variables, rows, time), others)


def _pretraining(imitation: Imitation, policy: ActorCritic, env: Env | HostEnvs) -> Pretrain:
    # Arrays are checked at once; an expert plays only if the run turns out to be new.
    given = None if imitation.expert is not None else demonstrations.from_arrays(imitation, policy)
    envs = expert.on_host(env)
    programs = functools.cache(functools.partial(fit.compile_fit, imitation, policy))

    def pretrain(
        variables: Variables, key: Array, say: Callable[[str], None]
    ) -> tuple[Variables, Metrics]:
        play_key, fit_key = jax.random.split(key)
        shown = given or expert.record(imitation.expert, envs, imitation.steps, play_key)
        return fit.fit(imitation, policy, programs, shown, variables, fit_key, say)

    return pretrain


def _check_huge_bounds(policy: ActorCritic, door: Door) -> None:
    meant, doubtful = HugeBounds.of(policy.action_space, policy.blueprint.squash_actions)
    if doubtful.any() or (meant.any() and not policy.huge_bounds):
        door.warn(
            "huge bounds",
            f"the action space {policy.action_space} has huge bounds, which are taken to mean "
            "none: actions start near 0, and move in units of 1. If that is right, write np.inf. "
            "If they should span the bounds, give the env actions from -1 to 1 and scale them in "
            "it, or set squash_actions=True in a new run.",
        )


def _is_masked(policy: ActorCritic, env: Env | HostEnvs, was_masked: bool) -> bool:
    """Whether acting needs a mask from outside the observation, which shows at the first reset."""
    return was_masked or (isinstance(env, HostEnvs) and env.masked and not policy.observes_mask)


def _stored(policy: ActorCritic, env: Env | HostEnvs, was_masked: bool) -> dict[str, Any]:
    marks = {"huge_bounds": policy.huge_bounds, "masked": _is_masked(policy, env, was_masked)}
    return {
        "kind": "control",
        "observation_space": spaces.to_json(env.observation_space),
        "action_space": spaces.to_json(env.action_space),
    } | {name: True for name, holds in marks.items() if holds}


def _agent(policy: ActorCritic, env: Env | HostEnvs, was_masked: bool, weights: Weights) -> Agent:
    compiled = None if isinstance(env, HostEnvs) else env
    return Agent(policy, weights, compiled, _is_masked(policy, env, was_masked))


def _evaluation_metrics(
    score: Callable[[Agent], Scores],
    make_agent: Callable[[Weights], Agent],
    weights: Weights,
    frozen: None,
) -> Metrics:
    scores = score(make_agent(weights))
    given = {name: values[~np.isnan(values)] for name, values in scores.info.items()}
    means = {name: float(values.mean()) for name, values in given.items() if values.size}
    means |= {"return": scores.mean_return, "length": scores.mean_length}
    means["unfinished"] = float(np.mean(~scores.finished))
    return {f"eval/{name}": mean for name, mean in means.items()}
