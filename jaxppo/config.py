"""The settings of a run on an env."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import jax
from gymnasium.vector import VectorEnv
from jax.sharding import Mesh

from jaxppo import _compiler, _env_task, _processes, _sharding, losses
from jaxppo._evaluation import MOST_EPISODES, EvaluationSettings, open_evaluator
from jaxppo._fields import NON_NEGATIVE, POSITIVE, set_aside, setting
from jaxppo._host.batch import HostEnvs
from jaxppo._host.door import Door
from jaxppo._host.spaces import leaves
from jaxppo._imitation.reference import WithReference
from jaxppo._imitation.settings import Imitation
from jaxppo._settings import Settings
from jaxppo._task import Guess, Task
from jaxppo._warn import Once
from jaxppo.envs._open import check_env, describe, door_for, open_env
from jaxppo.envs._protocol import Env
from jaxppo.networks._policy import ActorCritic
from jaxppo.networks._settings import LOG_STD, refuse_unused_options
from jaxppo.networks._specs import MLP, Network, Recurrent, from_table
from jaxppo.rollout import _suspects
from jaxppo.rollout._compiled import MOST_ENDS, CompiledCollector
from jaxppo.rollout._host import PythonCollector
from jaxppo.rollout._restarts import Spares
from jaxppo.types import Collector

__all__ = ["Config"]

_DEFAULT_ENVS = 8
_MOST_STEPS = 1_000_000_000  # In one rollout. Each takes two keys, and int32 numbers those.
_MOST_SHUFFLED = 10_000_000_000  # All epochs' orders are drawn at once.
# The same in every run, so that runs are compared on the same episodes.
_EVAL_SEED = 2**31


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

    network: Network = setting(
        MLP(), "A built-in network, or your own Flax module.", read=from_table
    )
    shared_trunk: bool = setting(False, "Let actor and critic share all but their last layer.")
    critic_only_keys: tuple[str, ...] = setting(
        (), "Keys of a Dict observation that the actor does not see."
    )
    initial_log_std: float = setting(
        0.0, "The first log-std of Box actions, whose bounds count as -1 and 1.", LOG_STD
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
            if self.num_envs not in (None, self.env.num_envs) and not set_aside(self, "num_envs"):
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
        items, what = self._shuffled
        if self.epochs * items > _MOST_SHUFFLED:
            raise ValueError(
                f"epochs is {self.epochs:,}, over {items:,} {what}, but the limit for their "
                f"product is {_MOST_SHUFFLED:,}."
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
            _env_task.check_huge_bounds(policy, door)
            make_agent, evaluate = functools.partial(_env_task.agent, policy, env, was_masked), None
            if self.eval_every:
                trial = EvaluationSettings(self.eval_episodes, _EVAL_SEED)
                eval_env = self.env if self.eval_env is None else self.eval_env
                score = stack.enter_context(open_evaluator(policy, eval_env, trial, once))
                evaluate = functools.partial(_env_task.evaluation_metrics, score, make_agent)
            discount = self.gamma if self.normalize_rewards else None
            spares = _env_task.first_spares(env, policy, rows // mesh.size, time)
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
                stored=functools.partial(_env_task.stored, policy, env, was_masked),
                details=env.details if isinstance(env, HostEnvs) else {},
                initial_variables=jax.jit(policy.init, compiler_options=_compiler.for_one_call()),
                shapes=functools.partial(_env_task.shapes, policy, rows, time, spares),
                pretrain=_env_task.pretraining(self.imitation, policy, env)
                if self.imitation
                else None,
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
            PythonCollector(env, door, policy, time, mesh)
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
        has_bits = any(
            isinstance(x, gymnasium.spaces.MultiBinary) for x in leaves(env.action_space)
        )
        if self.imitation and not has_bits:
            reason = f"the actions are {env.action_space}, not MultiBinary"
            self.imitation._refuse_unused(reason, "on_weight")
        used = refuse_unused_options(self, env.action_space)
        return ActorCritic(
            env.observation_space,
            env.action_space,
            network=self.network,
            shared_trunk=self.shared_trunk,
            normalize_observations=self.normalize_observations,
            initial_log_std=used.initial_log_std,
            state_dependent_std=used.state_dependent_std,
            squash_actions=used.squash_actions,
            critic_only_keys=self.critic_only_keys,
            huge_bounds=huge_bounds,
        )
