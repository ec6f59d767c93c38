"""Rewrites a Stable-Baselines3 policy's weights so that a jaxppo network computes the same."""

import math
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import spaces

from jaxppo._devices.entry_point import entry_point
from jaxppo._env_task import Agent
from jaxppo._python_envs import MASK_KEY
from jaxppo._tools.sb3.modules import Branch, Layer, NatureCNN, as_array, branches_of, refuse
from jaxppo._tools.sb3.wrappers import env_observation_space, normalization_of, parts_of
from jaxppo._utils.messages import TrainingWarning
from jaxppo.distributions import MAX_LOG_STD, MIN_LOG_STD
from jaxppo.masked import Moments
from jaxppo.networks import CNN, MLP, ActorCritic, encode, is_normalizable
from jaxppo.task import Weights
from jaxppo.types import Tree

_MAX_PIXEL = 255


class _Input(NamedTuple):
    """For one part of the observation: `their flat input[order] = our input * scale + offset`."""

    order: np.ndarray
    """It has the shape of our input: `[n]`, or `[height, width, channels]`."""
    scale: float = 1.0
    offset: Any = 0.0


@entry_point()
def from_sb3(model: Any, vec_normalize: Any = None) -> Agent:
    """Returns an agent that has a Stable-Baselines3 model's actions and values.

    It takes raw observations, and its values are in the env's own reward units.

    Args:
        model: a loaded PPO or A2C, with an MlpPolicy, a CnnPolicy or a MultiInputPolicy.
        vec_normalize: the `VecNormalize` that it trained with. None: that of its env, if any.
    """
    branches, normalization = branches_of(model), normalization_of(model, vec_normalize)
    space, moments = env_observation_space(model), normalization.observations
    ours, theirs = parts_of(space), parts_of(model.observation_space)
    _check_spaces(ours, model.action_space, moments)
    inputs = {
        key: _input(leaf, theirs[key], moments.get(key), model.policy.normalize_images)
        for key, leaf in ours.items()
    }
    actor, critic = (_network(branch, inputs) for branch in branches.values())
    shared = model.policy.share_features_extractor and not any(x.hidden for x in branches.values())
    raw = [key for key, x in ours.items() if key and is_normalizable(x) and key not in moments]
    is_box = isinstance(model.action_space, spaces.Box)
    policy = ActorCritic(
        space,
        model.action_space,
        network=actor,
        critic_network=None if critic == actor else critic,
        shared_trunk=shared,
        normalize_observations=bool(moments),
        observation_clip=normalization.clip,
        unnormalized_keys=raw if moments else (),
        # Rescaled weights would act alike, but Adam's steps would grow with the bounds.
        scale_actions=not is_box,
    )
    params = {role: _params(branch, inputs) for role, branch in branches.items()}
    if shared:
        del params["critic"]["encoder"]
    if is_box:
        log_std = as_array(model.policy.log_std)
        params["actor"]["head"] = _gaussian(policy, params["actor"]["head"], log_std)
    # Rewards are divided by the returns' standard deviation there, and by their magnitude here.
    returns = _float32(normalization.returns)
    factor = normalization.reward_scale / float(returns.magnitude())
    params["critic"]["head"] = {name: x * factor for name, x in params["critic"]["head"].items()}
    stats = {key: moments.get(key) for key in ours}
    return Agent(policy, _float32(Weights(params, stats.get(None, stats), returns)))


def _check_spaces(parts: dict[Any, Any], actions: Any, moments: dict[Any, Moments]) -> None:
    if MASK_KEY in parts:
        refuse(f"the observation's key {MASK_KEY!r}", "jaxppo would mask the actions by it.")
    for leaf in (*parts.values(), actions):
        if np.any(getattr(leaf, "start", 0)):
            refuse(f"{leaf}, which does not start at 0", "Stable-Baselines3 ignores the start.")
    if isinstance(actions, spaces.Box) and actions.dtype.kind != "f":
        refuse(f"the actions {actions}", "jaxppo would round them.")
    for key, own in moments.items():
        if key not in parts or own.mean.shape != parts[key].shape:
            refuse(
                f"a VecNormalize of {own.mean.shape} for the observations {parts.get(key, parts)}",
                "It is another model's, or a wrapper such as VecFrameStack came after it.",
            )
        if not is_normalizable(parts[key]):
            refuse(f"a VecNormalize of the image {parts[key]}", "jaxppo only scales its pixels.")


def _input(leaf: Any, theirs: Any, moments: Moments | None, normalize_images: bool) -> _Input:
    if not isinstance(leaf, spaces.Box):
        return _Input(np.arange(spaces.flatdim(leaf)))
    places = np.arange(math.prod(leaf.shape)).reshape(theirs.shape)
    if leaf.shape != theirs.shape:  # VecTransposeImage has moved the channels to the front.
        places = places.transpose(1, 2, 0)
    # Our encoding only moves and scales numbers, so encoding their places shows how.
    moved, unit = np.array(encode(leaf, None, np.stack([places, np.ones_like(places)])), float)
    order, scale = np.rint(moved / unit).astype(int), 1 / unit.flat[0]
    if moments:  # A mean that is large beside its spread loses digits in float32.
        lost = np.float32(moments.mean) - moments.mean
        offset = lost / np.sqrt(moments.variance + 1e-8)
        return _Input(order, scale, offset.ravel()[order])
    is_pixels = len(leaf.shape) == 3 and leaf.dtype == np.uint8
    is_pixels = is_pixels and bool(np.all((leaf.low == 0) & (leaf.high == _MAX_PIXEL)))
    return _Input(order, scale / _MAX_PIXEL if normalize_images and is_pixels else scale)


def _network(branch: Branch, inputs: dict[Any, _Input]) -> MLP | CNN:
    fields: dict[str, Any] = {"hidden": [len(x.bias) for x in branch.hidden]}
    fields["activation"] = branch.activation
    kinds = {
        _convolutions(key, extractor, inputs[key].order)
        for key, extractor in branch.extractors.items()
        if extractor or inputs[key].order.ndim == 3
    }
    if len(kinds) > 1:
        refuse(
            "images of which only some pass through the same NatureCNN",
            "jaxppo gives all images, and all Boxes of that shape, the same layers.",
        )
    if not kinds:
        return MLP(**fields)
    convolutions, image_features = kinds.pop()
    return CNN(**fields, convolutions=convolutions, image_features=image_features)


def _convolutions(key: Any, cnn: NatureCNN | None, order: np.ndarray) -> tuple[Any, int | None]:
    """Returns the fields of `CNN` for one image."""
    if cnn is None:
        return (), None
    if order.ndim != 3 or not np.array_equal(order.transpose(2, 0, 1).ravel(), range(order.size)):
        refuse(f"the shape of the image {key or 'observation'}", "Its channels are ambiguous.")
    pairs = zip(cnn.convolutions, cnn.strides, strict=True)
    layers = tuple((len(x.bias), x.weight.shape[-1], stride) for x, stride in pairs)
    return layers, len(cnn.dense.bias)


def _params(branch: Branch, inputs: dict[Any, _Input]) -> dict[str, Tree]:
    encoder: dict[str, np.ndarray] = {}
    features, images = {}, 0
    for key in sorted(inputs):  # As JAX orders a dict.
        features[key] = inputs[key]
        if cnn := branch.extractors[key]:
            encoder |= _image_params(f"images/{images}", cnn, inputs[key])
            features[key], images = _Input(np.arange(len(cnn.dense.bias))), images + 1
    first, *rest = *branch.hidden, branch.head
    ends = np.cumsum([features[key].order.size for key in branch.extractors])
    blocks = dict(zip(branch.extractors, np.split(first.weight, ends[:-1], axis=1), strict=True))
    columns, bias = [], first.bias
    for key, part in features.items():
        block = blocks[key][:, part.order.ravel()]
        columns.append(block * part.scale)
        bias = bias + (block * np.ravel(part.offset)).sum(1)
    *hidden, head = Layer(np.concatenate(columns, axis=1), bias), *rest
    for index, layer in enumerate(hidden):
        encoder |= _named(f"layers/{index}", layer.weight.T, layer.bias)
    return {"encoder": encoder, "head": {"kernel": head.weight, "bias": head.bias}}


def _image_params(name: str, cnn: NatureCNN, image: _Input) -> dict[str, np.ndarray]:
    """Moves the channels from the first axis, where torch has them, to the last."""
    params, scale = dict[str, np.ndarray](), image.scale
    for index, layer in enumerate(cnn.convolutions):
        kernel, scale = layer.weight.transpose(2, 3, 1, 0) * scale, 1.0
        params |= _named(f"{name}/layers/{index}", kernel, layer.bias)
    outputs, channels = len(cnn.dense.bias), len(cnn.convolutions[-1].bias)
    kernel = cnn.dense.weight.reshape(outputs, channels, -1).T.reshape(-1, outputs)
    return params | _named(f"{name}/features", kernel, cnn.dense.bias)


def _named(name: str, kernel: np.ndarray, bias: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{name}/kernel": kernel, f"{name}/bias": bias}


def _gaussian(policy: ActorCritic, head: Tree, log_std: np.ndarray) -> Tree:
    """Returns the output layer for a Box. Our outputs count from the allowed action nearest 0."""
    if (changed := np.flatnonzero((log_std < MIN_LOG_STD) | (log_std > MAX_LOG_STD))).size:
        warnings.warn(
            f"The log_std of the actions {changed} is {log_std[changed].round(2)}, and is clipped "
            f"to jaxppo's range of {MIN_LOG_STD} to {MAX_LOG_STD}. The likeliest actions are the "
            "same, but samples are not.",
            TrainingWarning,
            stacklevel=4,
        )
    return head | {"bias": policy.action_head.from_env(head["bias"][None])[0], "log_std": log_std}


def _float32(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: np.array(x, np.float32), tree)
