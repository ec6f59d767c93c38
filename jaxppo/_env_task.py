"""The parts of an env's `Task` that follow from its env and its policy."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxppo import _backend
from jaxppo._evaluation import Scores
from jaxppo._host import spaces
from jaxppo._host.batch import HostEnvs
from jaxppo._host.door import Door
from jaxppo._imitation import demonstrations, expert, fit
from jaxppo._imitation.settings import Imitation
from jaxppo._task import Pretrain, Shapes, Weights
from jaxppo.agent import Agent
from jaxppo.envs._protocol import Env
from jaxppo.networks._actions import HugeBounds
from jaxppo.networks._policy import ActorCritic
from jaxppo.rollout._assemble import trajectory_shapes
from jaxppo.rollout._restarts import Spares
from jaxppo.types import Array, Metrics, Variables


def first_spares(env: Env | HostEnvs, policy: ActorCritic, rows: int, time: int) -> Spares | None:
    if isinstance(env, HostEnvs) or not _backend.branches_on_host():
        return None
    return Spares.first(env, rows, time) if _backend.straight_line(_variables(policy)) else None


def _variables(policy: ActorCritic) -> Variables:
    return jax.eval_shape(lambda: policy.init(jax.random.key(0)))


def shapes(policy: ActorCritic, rows: int, time: int, spares: Spares | None) -> Shapes:
    variables = _variables(policy)
    others = {"spare starts of episodes": spares.count * spares.bytes_each} if spares else {}
    return Shapes(variables, trajectory_shapes(policy, variables, rows, time), others)


def pretraining(imitation: Imitation, policy: ActorCritic, env: Env | HostEnvs) -> Pretrain:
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


def check_huge_bounds(policy: ActorCritic, door: Door) -> None:
    meant, doubtful = HugeBounds.of(policy.action_space, policy.settings["squash_actions"])
    if doubtful.any() or (meant.any() and not policy.huge_bounds):
        door.warn(
            "huge bounds",
            f"the action space {policy.action_space} has huge bounds, which are taken to mean "
            "none: actions start near 0, and move in units of 1. If that is right, write np.inf. "
            "If they should span the bounds, give the env actions from -1 to 1 and scale them in "
            "it, or set squash_actions=True in a new run.",
        )
    if policy.huge_bounds and not policy.settings["squash_actions"]:
        door.warn(
            "huge bounds are meant",
            f"the action space {policy.action_space} has huge bounds, which are taken as meant: "
            "actions start midway between them. If a bound stands for none, write np.inf.",
        )


def _is_masked(policy: ActorCritic, env: Env | HostEnvs, was_masked: bool) -> bool:
    """Whether acting needs a mask from outside the observation, which shows at the first reset."""
    return was_masked or (isinstance(env, HostEnvs) and env.masked and not policy.observes_mask)


def stored(policy: ActorCritic, env: Env | HostEnvs, was_masked: bool) -> dict[str, Any]:
    marks = {"huge_bounds": policy.huge_bounds, "masked": _is_masked(policy, env, was_masked)}
    return {
        "kind": "control",
        "observation_space": spaces.to_json(env.observation_space),
        "action_space": spaces.to_json(env.action_space),
    } | {name: True for name, holds in marks.items() if holds}


def agent(policy: ActorCritic, env: Env | HostEnvs, was_masked: bool, weights: Weights) -> Agent:
    compiled = None if isinstance(env, HostEnvs) else env
    return Agent(policy, weights, compiled, _is_masked(policy, env, was_masked))


def evaluation_metrics(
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
