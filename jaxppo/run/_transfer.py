"""`init_from`: another run's weights, fitted to the run that starts from them."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxppo import _processes
from jaxppo._outliers import clip_rewards
from jaxppo._settings import Settings
from jaxppo._task import Task, TrainState, Weights
from jaxppo._warn import TrainingWarning
from jaxppo.advantages import running_returns
from jaxppo.masked import Moments
from jaxppo.run._describe import differences
from jaxppo.run._folder import RunFolder
from jaxppo.run._sameness import changed_spaces
from jaxppo.types import Array, Trajectory, Tree

# With these the same weights are another policy, if they fit at all.
_MEANING = (
    *("network", "shared_trunk", "critic_only_keys", "normalize_observations"),
    *("state_dependent_std", "squash_actions", "lora"),
)


def read(config: Settings, task: Task, like: Weights) -> tuple[Weights, bool]:
    """Returns the weights, and whether their critic is in raw units where this run's is not."""
    source = RunFolder(str(config.init_from))
    record = source.read()
    changes = _changes(record, config, task)
    try:
        while True:  # That run may be training, and all processes must get the same weights.
            iteration, weights = source.checkpoints().read_weights(like)
            if len(set(_processes.gather(iteration))) == 1:
                break
    except ValueError as error:
        if changes:
            raise ValueError(f"{error} Compared with init_from's run, {changes}.") from None
        raise
    if changes and _processes.is_first():
        message = f"The weights of init_from fit, but will act differently here: {changes}."
        warnings.warn(message, TrainingWarning, stacklevel=2)
    was_scaled = bool(record["config"].get("normalize_rewards"))
    is_scaled = task.learner.reward_discount is not None
    if was_scaled and not is_scaled:
        critic = _scaled(weights.params, weights.return_moments.magnitude())
        weights = weights._replace(params=critic)
    if not (was_scaled and is_scaled):
        weights = weights._replace(return_moments=without_scale(weights.return_moments))
    return weights, is_scaled and not was_scaled


def without_scale(moments: Moments) -> Moments:
    """By `jit`: across processes, `device_put` makes scalars that orbax cannot save."""
    return jax.jit(Moments.empty, out_shardings=jax.tree.map(lambda x: x.sharding, moments))()


def with_measured_scale(task: Task, state: TrainState, frozen: Tree, gamma: float) -> TrainState:
    """Puts a critic of raw returns into the units that this run's rewards will have.

    Those show only in play, so one rollout is collected and not learned from.
    """
    collect = (
        jax.jit(task.collector.collect) if task.collector.traceable else task.collector.collect
    )
    learner, key = state.learner, jax.random.fold_in(state.key, 2**32 - 1)
    moments = jax.jit(_moments)(collect(learner.variables(frozen), state.collector, key)[1], gamma)
    params = _scaled(learner.params, 1 / moments.magnitude())
    after = state._replace(learner=learner.replace(params=params, return_moments=moments))
    return jax.device_put(after, jax.tree.map(lambda x: x.sharding, state))


def _moments(rows: Trajectory, gamma: Array) -> Moments:
    reward, _ = clip_rewards(jnp.where(rows.mask, rows.reward, 0), Moments.empty())
    ended = rows.terminated | rows.truncated
    returns, _ = running_returns(reward, ended, jnp.zeros(len(reward)), gamma)
    return Moments.empty().update(returns, rows.mask)


def _scaled(params: dict[str, Tree], factor: Array) -> dict[str, Tree]:
    """The critic's last layer is linear, so this multiplies every value."""
    head = jax.tree.map(lambda x: jax.device_put(x * factor, x.sharding), params["critic"]["head"])
    return params | {"critic": params["critic"] | {"head": head}}


def _changes(record: Mapping[str, Any], config: Settings, task: Task) -> str:
    lines = [x for x in differences(record["config"], config) if x.partition(" ")[0] in _MEANING]
    if "action_space" in record["agent"]:
        before = {"action_space": record["agent"]["action_space"]}
        lines.append(changed_spaces(before, now := task.stored()))
        if now.get("huge_bounds") and not record["agent"].get("huge_bounds"):
            lines.append("that run did not scale its actions by such large bounds")
    return "; ".join(filter(None, lines))
