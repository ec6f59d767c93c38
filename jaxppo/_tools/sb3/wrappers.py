"""Reads what a model's vector env did to observations and rewards."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict

from jaxppo._python_envs import api_checks
from jaxppo._tools.sb3.modules import refuse
from jaxppo.masked import Moments
from jaxppo.networks import normalizer

_VEC_ENV = "stable_baselines3.common.vec_env"
_OUR_EPSILON = 1e-8  # That of `Moments.standardize`.


class Normalization(NamedTuple):
    """`VecNormalize`'s statistics, as float64 `Moments` with which jaxppo standardises alike."""

    observations: dict[str | None, Moments]
    """By key, or under None if the observation is no Dict."""
    clip: float
    returns: Moments
    reward_scale: float
    """What rewards were divided by."""


def normalization_of(model: Any, given: Any) -> Normalization:
    wrapper = _vec_normalize(model, given)
    found = Normalization({}, normalizer.MAX_STANDARD_DEVIATIONS, Moments.empty(), 1.0)
    if wrapper is not None and wrapper.norm_obs:
        each = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
        keys = wrapper.norm_obs_keys if isinstance(wrapper.obs_rms, dict) else [None]
        for key in keys:  # A reset alone counts an observation of each env.
            _check_trained(model, each[key].count - wrapper.num_envs, "observation")
        moments = {key: _observation_moments(each[key], wrapper.epsilon) for key in keys}
        clip = min(float(wrapper.clip_obs), float(np.finfo(np.float32).max))
        found = found._replace(observations=moments, clip=clip)
    if wrapper is not None and wrapper.norm_reward:
        returns = wrapper.ret_rms
        _check_trained(model, returns.count, "reward")
        found = found._replace(
            returns=Moments(returns.mean, returns.var, returns.count),
            reward_scale=float(np.sqrt(returns.var + wrapper.epsilon)),
        )
    return found


def env_observation_space(model: Any) -> Any:
    """Returns the model's space, with images as its env gives them, if it has an env."""
    space = model.observation_space
    for wrapper in _wrappers(model.env, "VecTransposeImage"):
        # A wrapper around that one, such as VecFrameStack, may have changed the space again.
        if wrapper.observation_space == space:
            return wrapper.venv.observation_space
    return space


def parts_of(space: Any) -> dict[Any, Any]:
    return dict(space.spaces) if isinstance(space, Dict) else {None: space}


def _vec_normalize(model: Any, given: Any) -> Any:
    if given is not None and not _wrappers(given, "VecNormalize"):
        raise TypeError(
            f"vec_normalize is a {type(given).__name__}, but must be a VecNormalize. jaxppo "
            "unpickles nothing, so load a file yourself: VecNormalize.load(path, env)."
        )
    found = _wrappers(model.env if given is None else given, "VecNormalize")
    if not found:
        # A model's file keeps this only if it learned under a VecNormalize.
        if getattr(model, "_last_original_obs", None) is not None:
            raise ValueError(
                "The model was trained under a VecNormalize, whose statistics are not in its "
                "file. Pass them: from_sb3(model, VecNormalize.load(path, env))."
            )
        return None
    wrapper, (base,) = found[0], api_checks.imported(f"{_VEC_ENV}.VecNormalize")
    if len(found) > 1:
        refuse("a VecNormalize inside another")
    for name in ("normalize_obs", "_normalize_obs", "normalize_reward"):
        if getattr(type(wrapper), name) is not getattr(base, name):
            refuse(f"{type(wrapper).__name__}, which has a {name} of its own")
    if not (wrapper.training or wrapper.norm_reward):
        raise ValueError(
            "The VecNormalize has training=False and norm_reward=False, as for evaluation, so "
            "the critic's units are not known. Set training to True, and norm_reward to what it "
            "was in training."
        )
    return wrapper


def _wrappers(env: Any, name: str) -> list[Any]:
    """Lists the wrappers of a kind, from the outside in."""
    if not isinstance(env, api_checks.imported(f"{_VEC_ENV}.VecEnvWrapper")):
        return []
    inner: Any = vars(env).get("venv")
    return [env] * isinstance(env, api_checks.imported(f"{_VEC_ENV}.{name}")) + _wrappers(
        inner, name
    )


def _check_trained(model: Any, count: float, what: str) -> None:
    if model.num_timesteps and count < 1:
        raise ValueError(
            f"The model has been trained, but its VecNormalize has seen no {what} of a step. Pass "
            "the one that it trained with: from_sb3(model, VecNormalize.load(path, env))."
        )


def _observation_moments(running: Any, epsilon: float) -> Moments:
    variance = running.var + (epsilon - _OUR_EPSILON)
    if np.any(variance < 0):
        refuse(f"epsilon={epsilon} with a feature that hardly varies", "jaxppo's is 1e-8.")
    return Moments(running.mean, variance, running.count)
