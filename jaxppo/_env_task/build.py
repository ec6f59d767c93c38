"""Puts an env, a policy, a collector and a learner together into a task."""

import contextlib
import dataclasses
import functools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import MultiBinary
from jax.sharding import Mesh

from jaxppo._backends import backend, compiler
from jaxppo._config import description
from jaxppo._config.fields import chosen_by_preset, refuse_unused
from jaxppo._config.ppo_settings import make_learner, ppo_plan
from jaxppo._devices import processes, program_bytes, sharding
from jaxppo._env_task import compatibility, footprint, health, stored, transfer
from jaxppo._env_task.agent import Agent
from jaxppo._env_task.env_access import JaxEnvAccess, PythonEnvAccess
from jaxppo._env_task.evaluation import EvaluationSettings, Scores, open_evaluator
from jaxppo._env_task.imitation import Imitator, WithReference
from jaxppo._env_task.settings import EnvSettings, check_devices
from jaxppo._env_task.team import Team
from jaxppo._python_envs import (
    AgentGrouping,
    MultiAgentSpec,
    ObservationValidator,
    PythonEnvs,
    spaces,
)
from jaxppo._store import declarations
from jaxppo._utils.messages import Once, counted
from jaxppo.envs import (
    Env,
    RslRlEnvs,
    agent_spec_of,
    describe,
    open_env,
    restarts,
    validator_for,
    with_attributes,
)
from jaxppo.networks import (
    CNN,
    MLP,
    ActorCritic,
    policy_for,
    refuse_unused_options,
)
from jaxppo.rollout import (
    MOST_ENDS,
    JaxCollector,
    PythonCollector,
    ResetPool,
    RslRlCollector,
    observation_checks,
    trajectory_shapes,
)
from jaxppo.task import (
    Check,
    Compilation,
    Evaluator,
    Footprint,
    Reporting,
    ResetPoolSize,
    Screened,
    Shapes,
    Storage,
    Task,
    TaskHooks,
    Warn,
    Weights,
)
from jaxppo.types import Collector, Metrics, Tree, Variables

# The same in every run, so that runs are compared on the same episodes.
_EVAL_SEED = 2**31
_SHOWN_ELSEWHERE = "env", "total_steps", "num_envs", "rollout_steps", "workers", "imitation"
_NOT_LISTED = *_SHOWN_ELSEWHERE, "env_kwargs", "eval_env"  # The last two may hold a user's texts.
_PROGRESS = {"return": "episode/return", "length": "episode/length", "KL": "policy/kl"}
_LINE = 70
_SMALL_VALUE_GAIN = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(EnvSettings):
    """What `train` needs to learn a policy for an env. It is checked as soon as it is made.

    docs/reference/fields.md lists the fields.
    """

    def _open(
        self, stored: Mapping[str, Any] | None
    ) -> contextlib.AbstractContextManager[Task[Agent]]:
        return open_task(self, stored)

    def _conflict_with(self, stored: Mapping[str, Any]) -> str | None:
        if stored.get("async_rollouts", False) != self.async_rollouts:  # Its checkpoints differ.
            return f"a run with async_rollouts={not self.async_rollouts}, which cannot change"
        if (stored.get("total_steps") == 0) == (self.total_steps == 0):
            return None
        if self.total_steps:
            return "a run of imitation alone, and total_steps cannot change from 0"
        return "a run with PPO, and total_steps cannot change to 0"


@contextlib.contextmanager
def open_task(config: EnvSettings, stored: Mapping[str, Any] | None) -> Iterator[Task[Agent]]:
    own_rows = config._rows // processes.count()
    with contextlib.ExitStack() as resources:
        once = Once()
        roster = stored.get("roster") if stored else None
        before = MultiAgentSpec.from_json(roster) if roster else None
        env = resources.enter_context(_open_env(config, own_rows, once, before))
        # This starts JAX, which must know by now whether it shares a card with a simulator.
        mesh = sharding.make_mesh(config.devices, config.model_shards)
        if config.total_steps:
            check_devices(config, mesh)
        compatibility.check_env(config, env, own_rows)
        if before and (agent_spec := agent_spec_of(env)):
            compatibility.check_same_groups(before, agent_spec)
        if stored and not stored.get("restarts") and restarts(env):  # It began without them.
            env = with_attributes(env, {"restart": None})
        opened = _OpenEnv(
            config, env, validator_for(config.env, env, once), once, mesh, resources, stored
        )
        policy = _policy(config, env, stored.get("huge_bounds", False) if stored else True)
        compatibility.check_huge_bounds(policy, opened.validator)
        collector, hooks = opened.around(policy)
        if not config.total_steps:
            assert hooks.pretraining
            alone = hooks.pretraining.task(jax.random.key(config.seed))
            evaluated = dataclasses.replace(alone.hooks, evaluator=hooks.evaluator)
            yield dataclasses.replace(alone, hooks=evaluated)
            return
        discount = "gamma" if config.normalize_rewards else None
        iterations = config.planned_iterations
        yield Task(
            config=config,
            learner=make_learner(config, policy, iterations, mesh.size, reward_discount=discount),
            collector=collector,
            mesh=mesh,
            rows=opened.rows,
            iterations=iterations,
            steps_per_iteration=config._rows * config.rollout_steps,
            hooks=hooks,
        )


@dataclasses.dataclass(frozen=True)
class _OpenEnv:
    """An open env, which any policy for its spaces can be given."""

    config: EnvSettings
    env: Env | PythonEnvs
    validator: ObservationValidator
    once: Once
    mesh: Mesh
    resources: contextlib.ExitStack
    stored: Mapping[str, Any] | None

    @property
    def rows(self) -> int:
        agent_spec = agent_spec_of(self.env)
        return self.config._rows * (len(agent_spec.agents) if agent_spec else 1)

    @functools.cached_property
    def _access(self) -> JaxEnvAccess | PythonEnvAccess:
        env = self.env
        return PythonEnvAccess(env) if isinstance(env, PythonEnvs) else JaxEnvAccess(env)

    @functools.cached_property
    def _env_settings(self) -> dict[str, Any]:
        return stored.env_settings(description.describe(self.config.env), self.config.env_kwargs)

    def around(self, policy: ActorCritic) -> tuple[Collector, TaskHooks[Agent]]:
        config, env = self.config, self.env
        compatibility.check_fits(policy, env)
        if isinstance(env, RslRlEnvs):
            compatibility.check_hidden(policy, env.critic_only_keys(config.critic_only_keys))
        count, rows, time = config._rows, self.rows, config.rollout_steps
        variables = functools.cache(lambda: jax.eval_shape(lambda: policy.init(jax.random.key(0))))
        inner: Any = (
            RslRlCollector(
                env, self.validator, policy, time, self.mesh, stagger_steps=config.stagger_steps
            )
            if isinstance(env, RslRlEnvs)
            else PythonCollector(
                env,
                self.validator,
                policy,
                time,
                self.mesh,
                stagger_steps=config.stagger_steps,
                lags=config.async_rollouts,
            )
            if isinstance(env, PythonEnvs)
            else JaxCollector(
                env,
                policy,
                count,
                time,
                stagger_steps=config.stagger_steps,
                _validator=self.validator,
            )
        )
        has_reference = config.imitation and config.imitation.kl_coef
        pool = None
        if inner.traceable and backend.branches_on_host() and backend.straight_line(variables()):
            pool = ResetPool.first(inner.env, count // self.mesh.size, time)

        def make_agent(weights: Weights) -> Agent:
            own = weights._replace(
                params={name: weights.params[name] for name in variables().params}
            )
            if agent_spec := agent_spec_of(env):
                agent: Agent = Team(policy, own, agent_spec)
            else:
                agent = Agent(policy, own, env if inner.traceable else None, self._is_masked())
            agent._env_settings = self._env_settings
            return agent

        def restart() -> None:
            self._access.check_unchanged()
            if not inner.traceable:
                inner.restart()

        lags, acting = config.async_rollouts, "" if inner.traceable else inner._describe()
        shapes = functools.cache(lambda: _shapes(policy, variables(), rows, time, pool, lags))
        hooks = TaskHooks(
            reporting=Reporting(self._overview(acting), ppo_plan, _PROGRESS, self._checks),
            storage=self._storage(policy),
            evaluator=Evaluator(self._evaluator(policy, make_agent)),
            compilation=Compilation(_compiler_options, _pool_size(pool)),
            footprint=Footprint(
                shapes=lambda _: shapes(),
                needs=footprint.needs,
                traced=True,
                exact=isinstance(env, RslRlEnvs) and not has_reference,
                rollout_fields="num_envs or rollout_steps",
                model="network",
            ),
            make_agent=make_agent,
            envs=self._access,
            restart=restart,
            collect_ahead=inner._collect_ahead if lags else None,
            with_policy=self.around,
        )
        if config.imitation:
            imitator = Imitator(config, config.imitation, policy, env, hooks)
            hooks = dataclasses.replace(hooks, pretraining=imitator.pretraining)
        return WithReference(inner, policy, rows) if has_reference else inner, hooks

    def _overview(self, acting: str) -> dict[str, str]:
        config, agent_spec = self.config, agent_spec_of(self.env)
        lines = {
            "env": describe(config.env, self.env),
            "rollout": f"{counted(config._rows, 'env')} x {counted(config.rollout_steps, 'step')}",
            "acting": acting,
            "groups": _groups_line(config, self.env) if isinstance(self.env, RslRlEnvs) else "",
            "agents": agent_spec.describe() if agent_spec else "",
            "settings": _settings_line(config),
        }
        return {label: text for label, text in lines.items() if text}

    def _storage(self, policy: ActorCritic) -> Storage:
        config, env, hidden = self.config, self.env, policy.settings["critic_only_keys"]
        return Storage(
            record=lambda: (
                stored.record(policy, self._is_masked(), agent_spec_of(env), config.env_kwargs)
                | ({"restarts": True} if restarts(env) else {})
                | ({"critic_only_keys": list(hidden)} if isinstance(env, RslRlEnvs) else {})
            ),
            transfer=transfer.TRANSFER,
            pinned=("huge_bounds", "restarts", "roster"),
            declared=_declared(config, env),
            migrate_state=transfer.clear_stale_reward_scale,
        )

    def _is_masked(self) -> bool:
        """Whether acting needs a mask from outside the observation. Only play shows it."""
        needs_mask = isinstance(self.env, PythonEnvs) and self.env.needs_mask
        return (self.stored or {}).get("masked", False) or needs_mask

    def _checks(self, task: Task, config: EnvSettings, warn: Warn) -> list[Check]:
        def observations(_: int, metrics: Metrics) -> None:
            observation_checks.report(self.validator, metrics)

        return [
            Screened(observations, observation_checks.screen),
            *health.checks(task, config, warn),
        ]

    def _evaluator(self, policy: ActorCritic, make_agent: Callable[[Weights], Agent]) -> Any:
        config = self.config
        if not config.eval_every:
            return None
        settings = EvaluationSettings(config.eval_episodes, _EVAL_SEED)
        env, kwargs = config.eval_env, dict[str, Any]()
        if env is None:
            env, kwargs = config.env, dict(config.env_kwargs)
        agent_spec = agent_spec_of(self.env)
        grouping = agent_spec.grouping if agent_spec else AgentGrouping()
        made = None if config.eval_env is not None or isinstance(self.env, PythonEnvs) else self.env
        evaluator = open_evaluator(policy, env, settings, self.once, kwargs, grouping, made)
        score = self.resources.enter_context(evaluator)
        return lambda weights, _: _metrics_of(score(make_agent(weights)))


def _declared(config: EnvSettings, env: Env | PythonEnvs) -> Any:
    """What the config cannot show: the env that its name or function has made."""
    if isinstance(env, PythonEnvs):
        return env.declared
    return {} if env is config.env else declarations.entries_of("env.made", env)


def _groups_line(config: EnvSettings, env: RslRlEnvs) -> str:
    hidden = env.critic_only_keys(config.critic_only_keys)
    seen = ", ".join(name for name in env.observation_space if name not in hidden)
    return f"the actor sees {seen}" + f", and the critic also {', '.join(hidden)}" * bool(hidden)


def _settings_line(config: EnvSettings) -> str:
    """Lists those that no other line of the plan shows."""
    chosen = chosen_by_preset(config)
    chosen = {name: x for name, x in chosen.items() if name not in _NOT_LISTED and x != {}}
    for name in stored.NETWORK_FIELDS if config.init_from else ():
        if not isinstance(chosen.get(name), MLP | CNN):  # An agent's own module may hold texts too.
            chosen.pop(name, None)
    text = " ".join(f"{name}={x!r}".replace(" ", "") for name, x in chosen.items())
    return "\n".join(textwrap.wrap(text, _LINE, break_long_words=False, break_on_hyphens=False))


def _open_env(config: EnvSettings, count: int, once: Once, before: MultiAgentSpec | None) -> Any:
    legacy = bool(before and before.legacy)
    return open_env(
        config.env,
        count,
        config.workers if config.workers == "auto" else min(config.workers, count),
        once,
        kwargs=config.env_kwargs,
        grouping=AgentGrouping(config.agent_groups, config.central_critic, legacy=legacy),
        steps=config.total_steps // config._rows,
    )


def _policy(config: EnvSettings, env: Env | PythonEnvs, huge_bounds: bool) -> ActorCritic:
    space = env.action_space
    used = refuse_unused_options(config, space)
    if config.imitation and not any(isinstance(x, MultiBinary) for x in spaces.leaves(space)):
        cause = f"the actions are {space}, not MultiBinary"
        refuse_unused(config.imitation, cause, "on_weight", "off_target")
    make: Any = functools.partial(ActorCritic, env.observation_space, space)
    if agent_spec := agent_spec_of(env):
        make = functools.partial(policy_for, agent_spec)
    fields = {name: getattr(used, name) for name in stored.ALL_POLICY_FIELDS}
    if isinstance(env, RslRlEnvs):
        fields["critic_only_keys"] = env.critic_only_keys(config.critic_only_keys)
    # Robots' rewards are scaled by the time step. A new critic's noise would drown them, and for
    # long if the values are clipped.
    if isinstance(env, RslRlEnvs) or not (config.normalize_rewards or config.value_clip is None):
        fields["value_gain"] = _SMALL_VALUE_GAIN
    return make(heads=config._heads, huge_bounds=huge_bounds, **fields)


def _compiler_options(task: Task, params: Tree, runs: int) -> dict[str, Any]:
    steps = task.steps_per_iteration
    minibatch = steps // getattr(task.learner, "minibatches", 1)
    return compiler.for_many_calls(params, runs * minibatch, steps)


def _pool_size(pool: ResetPool | None) -> ResetPoolSize | None:
    if pool is None:
        return None
    return ResetPoolSize(
        pool.count, MOST_ENDS, lambda needed, runs: _pool_size(pool.grown(needed, runs))
    )


def _shapes(
    policy: ActorCritic,
    variables: Variables,
    rows: int,
    time: int,
    pool: ResetPool | None,
    lags: bool,
) -> Shapes:
    others = {"reset pool": pool.count * pool.bytes_each} if pool else {}
    trajectory = trajectory_shapes(policy, variables, rows, time, lags=lags)
    if lags:  # The update works on a copy of the weights, the older ones and Adam's two moments.
        others["async_rollouts"] = 5 * program_bytes.tree_bytes(variables.params)
    return Shapes(variables, trajectory, others)


def _metrics_of(scores: Scores) -> Metrics:
    given = {name: values[~np.isnan(values)] for name, values in scores.info.items()}
    means = {name: float(values.mean()) for name, values in given.items() if values.size}
    means |= {"return": scores.mean_return, "length": scores.mean_length}
    means["unfinished"] = float(np.mean(~scores.finished))
    return {f"eval/{name}": mean for name, mean in means.items()}
