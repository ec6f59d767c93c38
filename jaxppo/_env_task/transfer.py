"""Adapts the weights of `init_from` to a new run: its extra heads, and its reward scale."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxppo._devices import layout
from jaxppo._update.outliers import clip_rewards
from jaxppo.advantages import running_returns
from jaxppo.masked import Moments
from jaxppo.task import Task, TrainState, Transfer, Weights
from jaxppo.types import Array, Trajectory, Tree


def clear_stale_reward_scale(task: Task, state: TrainState) -> TrainState:
    """Clears the reward scale that an older unscaled run may have kept from its `init_from`."""
    if getattr(task.learner, "reward_discount", None) is not None:
        return state
    moments = _empty_like(state.learner.return_moments)
    return state.replace(learner=state.learner.replace(return_moments=moments))


def _adopt(
    task: Task, record: Mapping[str, Any], read: Callable[..., Weights], like: Weights
) -> tuple[Weights, Any]:
    """Returns the adapted weights, and any function that must then adjust the first state."""
    weights = _with_own_heads(task, record["agent"].get("heads", {}), read, like)
    was_scaled = bool(record["config"].get("normalize_rewards"))
    is_scaled = getattr(task.learner, "reward_discount", None) is not None
    if was_scaled and not is_scaled:
        params = _scale_critic(weights.params, weights.return_moments.magnitude())
        weights = weights._replace(params=params)
    if not (was_scaled and is_scaled):
        weights = weights._replace(return_moments=_empty_like(weights.return_moments))
    unscaled = is_scaled and not was_scaled
    return weights, functools.partial(_with_measured_scale, task) if unscaled else None


def _with_own_heads(
    task: Task, theirs: Mapping[str, Any], read: Callable[..., Weights], like: Weights
) -> Weights:
    """Takes the extra heads that both runs have alike. This run's others start anew."""
    ours = task.hooks.storage.record().get("heads", {})
    if ours == theirs:
        return read(like)
    shared = {name for name in ours if theirs.get(name) == ours[name]}
    flat = functools.partial(flatten_dict, keep_empty_nodes=True)
    wanted = {
        path: x
        for path, x in flat(like.params).items()
        if path[1:2] != ("heads",) or path[2] in shared
    }
    others = [f"params.{x['on']}.heads.{name}" for name, x in theirs.items() if name not in shared]
    weights = read(like._replace(params=unflatten_dict(wanted)), tuple(others))
    new = task.new_variables(jax.random.key(task.config.seed)).params
    return weights._replace(params=unflatten_dict(flat(new) | flat(weights.params)))


def _empty_like(moments: Moments) -> Moments:
    """Returns empty moments, by `jit`: orbax cannot save `device_put`'s multi-process scalars."""
    return jax.jit(Moments.empty, out_shardings=jax.tree.map(lambda x: x.sharding, moments))()


def _with_measured_scale(task: Task, state: TrainState, frozen: Tree) -> TrainState:
    """Rescales a critic that was trained on raw rewards to this run's normalised rewards.

    The scale is measured on one rollout, which is not learned from.
    """
    collect = (
        jax.jit(task.collector.collect) if task.collector.traceable else task.collector.collect
    )
    learner, key = state.learner, jax.random.fold_in(state.key, 2**32 - 1)
    variables = task.learner.variables(learner, frozen)
    with layout.tracing(task.mesh):
        rollout = collect(variables, state.collector, key)[1]
    moments = jax.jit(_return_moments)(rollout, variables.coefficients["gamma"])
    params = _scale_critic(learner.params, 1 / moments.magnitude())
    after = state.replace(learner=learner.replace(params=params, return_moments=moments))
    return jax.device_put(after, jax.tree.map(lambda x: x.sharding, state))


def _return_moments(rows: Trajectory, gamma: Array) -> Moments:
    reward, _ = clip_rewards(jnp.where(rows.mask, rows.reward, 0), Moments.empty())
    ended = rows.terminated | rows.truncated
    returns, _ = running_returns(reward, ended, jnp.zeros(len(reward)), gamma)
    return Moments.empty().update(returns, rows.mask)


def _scale_critic(params: dict[str, Tree], factor: Array) -> dict[str, Tree]:
    """Multiplies every value by `factor`, by scaling the critic's linear output layer."""
    if groups := params["critic"].get("groups"):
        each = {name: _scale_critic({"critic": x}, factor)["critic"] for name, x in groups.items()}
        return params | {"critic": {"groups": each}}
    head = jax.tree.map(lambda x: jax.device_put(x * factor, x.sharding), params["critic"]["head"])
    return params | {"critic": params["critic"] | {"head": head}}


TRANSFER = Transfer(
    meaning=(
        *("network", "shared_trunk", "critic_only_keys", "normalize_observations"),
        *("state_dependent_std", "squash_actions", "central_critic", "critic_network"),
    ),
    adopt=_adopt,
)
