"""Imitation as a task: an iteration is an epoch over the demonstrations."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

from jaxppo._backends import compiler
from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes, program_bytes, programs, sharding
from jaxppo._env_task.agent import Agent
from jaxppo._env_task.imitation import demonstrations, expert
from jaxppo._env_task.imitation.cloning import BehaviorCloningLearner
from jaxppo._env_task.imitation.settings import Imitation
from jaxppo._python_envs import PythonEnvs
from jaxppo.envs import Env
from jaxppo.networks import ActorCritic
from jaxppo.rollout import SteppedJaxEnvs
from jaxppo.task import Evaluator, Need, Pretraining, Reporting, Shapes, Task, TaskHooks, plan_of
from jaxppo.types import Array, Metrics, Trajectory, Variables

_SALT = np.uint32(0x5EED5EED)
_EXPERT_ENVS = 16  # Few enough that each plays whole episodes, whatever num_envs is.


class Demonstrated:
    """A `Collector` whose every rollout is the demonstrations, which are the frozen variables."""

    traceable = True

    def init(self, variables: Variables, key: Array) -> None:
        return None

    def collect(
        self, variables: Variables, state: None, key: Array
    ) -> tuple[None, Trajectory, Metrics]:
        return None, variables.frozen, {}


class Imitator:
    """Makes the imitation tasks of one env and policy. A sweep has one for each seed."""

    def __init__(
        self,
        config: RunSettings,
        settings: Imitation,
        policy: ActorCritic,
        env: Env | PythonEnvs,
        hooks: TaskHooks[Agent],
    ) -> None:
        self._config, self._settings, self._policy = config, settings, policy
        self._envs = env if isinstance(env, PythonEnvs) else SteppedJaxEnvs(env, _EXPERT_ENVS)
        self._hooks = hooks
        # Arrays are checked at once; a user's code is called only if the run turns out to need it.
        self._given = None
        if settings.observations is not None:
            self._given = demonstrations.from_arrays(settings, policy)
        self._learner = functools.cache(self._new_learner)
        self._draw = programs.Shared(policy.init, compiler_options=compiler.for_one_call())

    @property
    def pretraining(self) -> Pretraining:
        return Pretraining("imitation", self._task, _summary)

    def _task(self, key: Array) -> Task[Agent]:
        if self._settings.demonstrations and not self._given:
            self._given = demonstrations.from_function(self._settings, self._policy)
        shown = self._given or self._record(key)
        rows, minibatches = demonstrations.as_rows(shown, self._policy, self._settings.batch_size)
        # Every device does all the work, so that the result does not depend on how many there are.
        mesh = sharding.make_mesh(1 if processes.count() == 1 else None)
        rows = jax.device_put(jax.device_get(rows), sharding.replicated(mesh))
        hooks, steps = self._hooks, len(shown.ended)
        own = dataclasses.replace(
            hooks,
            reporting=Reporting(
                {
                    "env": hooks.reporting.overview["env"],
                    "imitates": f"{steps:,} demonstrated steps",
                },
                plan=lambda task: plan_of(task, 1, minibatches),
                progress={"imitation loss": "loss/total"},
                checks=lambda *_: [_check],
            ),
            evaluator=Evaluator(None),
            compilation=hooks.compilation._replace(reset_pool=None),
            footprint=hooks.footprint._replace(
                shapes=functools.partial(self._shapes, rows),
                needs=_needs,
                rollout_fields="the number of demonstrated steps",
            ),
            read_variables=lambda _, key: self._draw(key).replace(frozen=rows),
            envs=None,
            any_seed=self._given is not None,
            with_policy=None,
        )
        return Task(
            config=self._config,
            learner=self._learner(minibatches),
            collector=Demonstrated(),
            mesh=mesh,
            rows=0,
            iterations=self._settings.epochs,
            steps_per_iteration=steps,
            hooks=own,
        )

    def _record(self, key: Array) -> demonstrations.Demonstrations:
        bits = np.array(jax.random.key_data(key))
        bits[-1] ^= _SALT
        play_key = jax.random.split(jax.random.wrap_key_data(jnp.asarray(bits)))[0]
        with processes.sharing_failures():
            shown = expert.record(self._settings.expert, self._envs, self._settings.steps, play_key)
        if processes.count() == 1:
            return shown
        # An expert or an env may be random in ways that no seed reaches.
        first = multihost_utils.broadcast_one_to_all(shown)
        return jax.tree.map(lambda x, own: np.asarray(x, own.dtype), first, shown)

    def _new_learner(self, minibatches: int) -> Any:
        settings = self._settings
        rate = optax.linear_schedule(settings.learning_rate, 0, settings.epochs * minibatches)
        return BehaviorCloningLearner(
            policy=self._policy,
            optimizer=optax.adam(rate),
            minibatches=minibatches,
            on_weight=settings.on_weight,
            off_target=settings.off_target,
        )

    def _shapes(self, rows: Trajectory, task: Task) -> Shapes:
        data = jax.eval_shape(lambda x: x, rows)
        variables = self._hooks.footprint.shapes(task).variables.replace(frozen=data)
        return Shapes(variables, data.replace(**dict.fromkeys(vars(data))), {})


def _summary(task: Task, history: Mapping[str, Any]) -> tuple[Metrics, dict[str, str]]:
    losses = history.get("loss/imitation", np.zeros(0)).tolist()
    line = f"{task.steps_per_iteration:,} steps, {task.iterations} epochs"
    if not losses:
        return {}, {"imitated": line}
    line += f", loss {losses[0]:.3g} in the first and {losses[-1]:.3g} in the last"
    return {"imitation/loss": losses[-1]}, {"imitated": line}


def _needs(task: Task, shapes: Shapes) -> dict[str, Need]:
    gradient, data = map(
        program_bytes.tree_bytes, (shapes.variables.params, shapes.variables.frozen)
    )
    return {"the update": Need(gradient, data, "lower imitation.batch_size")}


def _check(iteration: int, metrics: Metrics) -> None:
    if (forbidden := metrics.pop("imitation/forbidden")) > 0:
        raise ValueError(
            f"About {forbidden:.2%} of the demonstrated actions are ones that their action mask "
            "forbids."
        )
    if math.isfinite(metrics["nonfinite/gradient"]):
        raise ValueError("Imitation's gradient was not finite. Look at the observations.")
