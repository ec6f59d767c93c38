"""Imitation as a task: an iteration is an epoch over the demonstrations."""

import dataclasses
import functools
import math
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
from jaxppo.task import Need, Shapes, Task, TaskHooks
from jaxppo.types import Array, Metrics, Trajectory, Variables

_SALT = np.uint32(0x5EED5EED)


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
        support: TaskHooks[Agent],
    ) -> None:
        self._config, self._settings, self._policy = config, settings, policy
        self._envs, self._support = expert.on_host(env), support
        # Arrays are checked at once; a user's code is called only if the run turns out to need it.
        self._given = None
        if settings.observations is not None:
            self._given = demonstrations.from_arrays(settings, policy)
        self._cloner = functools.cache(self._new_cloner)
        self._draw = programs.Shared(policy.init, compiler_options=compiler.for_one_call())

    def task(self, key: Array, alone: bool = False) -> Task[Agent]:
        """`alone` says that no PPO follows, so that this task is the one to be evaluated."""
        if self._settings.demonstrations and not self._given:
            self._given = demonstrations.from_function(self._settings, self._policy)
        shown = self._given or self._record(key)
        rows, minibatches = demonstrations.as_rows(shown, self._policy, self._settings.batch_size)
        # Every device does all the work, so that the result does not depend on how many there are.
        mesh = sharding.make_mesh(1 if processes.count() == 1 else None)
        rows = jax.device_put(jax.device_get(rows), sharding.replicated(mesh))
        support, steps = self._support, len(shown.ended)
        own = dataclasses.replace(
            support,
            overview={"env": support.overview["env"], "imitates": f"{steps:,} demonstrated steps"},
            rewarded=False,
            footprint=support.footprint._replace(
                shapes=functools.partial(self._shapes, rows),
                needs=_needs,
                rollout_fields="the number of demonstrated steps",
            ),
            checks=lambda *_: [_check],
            read_variables=lambda _, key: self._draw(key).replace(frozen=rows),
            evaluate=support.evaluate if alone else None,
            guess=None,
            envs=None,
            any_seed=self._given is not None,
            with_policy=None,
        )
        return Task(
            config=self._config,
            learner=self._cloner(minibatches),
            collector=Demonstrated(),
            mesh=mesh,
            rows=0,
            iterations=self._settings.epochs,
            steps_per_iteration=steps,
            support=own,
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

    def _new_cloner(self, minibatches: int) -> Any:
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
        variables = self._support.footprint.shapes(task).variables.replace(frozen=data)
        return Shapes(variables, data.replace(**dict.fromkeys(vars(data))), {})


def _needs(task: Task, shapes: Shapes) -> dict[str, Need]:
    gradient = sum(map(program_bytes.array_bytes, jax.tree.leaves(shapes.variables.params)))
    data = sum(map(program_bytes.array_bytes, jax.tree.leaves(shapes.variables.frozen)))
    return {"the update": Need(gradient, data, "lower imitation.batch_size")}


def _check(iteration: int, metrics: Metrics) -> None:
    if (forbidden := metrics.pop("imitation/forbidden")) > 0:
        raise ValueError(
            f"About {forbidden:.2%} of the demonstrated actions are ones that their action mask "
            "forbids."
        )
    if math.isfinite(metrics["nonfinite/gradient"]):
        raise ValueError("Imitation's gradient was not finite. Look at the observations.")
