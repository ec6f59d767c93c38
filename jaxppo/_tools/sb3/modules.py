"""Reads a Stable-Baselines3 policy's layers into NumPy, and refuses any that jaxppo lacks."""

from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxppo._python_envs import api_checks

_COMMON = "stable_baselines3.common"
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "GELU": "gelu", "SiLU": "silu"}
# The options that make an activation JAX's function of that name.
_OPTIONS: dict[str, dict[str, Any]] = {"ELU": {"alpha": 1.0}, "GELU": {"approximate": "tanh"}}
_DISTRIBUTIONS = ("DiagGaussian", "Categorical", "MultiCategorical", "Bernoulli")
# A subclass that only chooses its layers overrides none of these.
_FORWARD_PASS = (
    *("predict", "_predict", "forward", "obs_to_tensor", "extract_features"),
    *("get_distribution", "_get_action_dist_from_latent", "predict_values", "evaluate_actions"),
)


class Layer(NamedTuple):
    """In torch's layout: the weight is `[outputs, inputs, ...]`."""

    weight: np.ndarray
    bias: np.ndarray


class NatureCNN(NamedTuple):
    convolutions: list[Layer]
    strides: list[int]
    dense: Layer


class Branch(NamedTuple):
    """The actor's or the critic's layers."""

    extractors: dict[str | None, NatureCNN | None]
    """By the observation's key, in the order in which their features are joined. None flattens."""
    hidden: list[Layer]
    activation: str
    head: Layer


def refuse(what: str, advice: str = "") -> NoReturn:
    raise ValueError(f"from_sb3 does not support {what}. {advice}".rstrip())


def branches_of(model: Any) -> dict[str, Branch]:
    """Returns the layers under "actor" and "critic"."""
    _check_model(model)
    policy = model.policy
    dense = policy.mlp_extractor
    _expect(dense, f"{_COMMON}.torch_layers.MlpExtractor", "the mlp_extractor")
    return {
        "actor": _branch(policy.pi_features_extractor, dense.policy_net, policy.action_net),
        "critic": _branch(policy.vf_features_extractor, dense.value_net, policy.value_net),
    }


def as_array(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().double().numpy().copy()


def _check_model(model: Any) -> None:
    algorithm: Any = api_checks.imported(f"{_COMMON}.base_class.BaseAlgorithm")
    if not isinstance(model, algorithm):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be a Stable-Baselines3 model. jaxppo "
            "unpickles nothing, so load a file yourself: from_sb3(PPO.load(path))."
        )
    policy = model.policy
    base: Any = api_checks.imported(f"{_COMMON}.policies.ActorCriticPolicy")
    if not isinstance(policy, base):
        refuse(
            f"{type(model).__name__}'s {type(policy).__name__}",
            "It takes the MlpPolicy, CnnPolicy and MultiInputPolicy of PPO and A2C.",
        )
    _check_inherited(model, algorithm[0], ("predict",))
    _check_inherited(policy, base[0], _FORWARD_PASS)
    if policy.use_sde:
        refuse("gSDE (use_sde=True)", "jaxppo's noise does not depend on the features in that way.")
    known = api_checks.imported(
        *(f"{_COMMON}.distributions.{x}Distribution" for x in _DISTRIBUTIONS)
    )
    if type(policy.action_dist) not in known:
        refuse(f"the distribution {type(policy.action_dist).__name__}")
    for name, module in policy.named_modules():
        if module._forward_hooks or module._forward_pre_hooks:
            refuse(f"the forward hook on {name or 'the policy'}", "Remove it first.")


def _check_inherited(value: Any, base: type, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(getattr(value, name), "__func__", None) is not getattr(base, name):
            refuse(f"{type(value).__name__}, which has a {name} of its own")


def _expect(module: Any, path: str, role: str) -> None:
    """Refuses subclasses too, which may compute anything."""
    if not _is(module, path):
        refuse(f"{type(module).__name__} as {role}", f"It needs a {path.rpartition('.')[2]} there.")


def _is(module: Any, path: str) -> bool:
    return type(module) in api_checks.imported(path)


def _branch(extractor: Any, hidden: Any, head: Any) -> Branch:
    layers, activation = _stack(_parts(hidden), "Linear")
    each: dict[str | None, Any] = {None: extractor}
    if _is(extractor, f"{_COMMON}.torch_layers.CombinedExtractor"):
        each = dict(extractor.extractors)
    extractors = {key: _extractor(x) for key, x in each.items()}
    return Branch(extractors, layers, activation, _layer(head, "Linear"))


def _extractor(module: Any) -> NatureCNN | None:
    if _is(module, f"{_COMMON}.torch_layers.FlattenExtractor") or _is(module, "torch.nn.Flatten"):
        return None
    if not _is(module, f"{_COMMON}.torch_layers.NatureCNN"):
        refuse(
            f"the features extractor {type(module).__name__}",
            "It knows FlattenExtractor, NatureCNN and CombinedExtractor.",
        )
    *parts, last = _parts(module.cnn)
    _expect(last, "torch.nn.Flatten", "the end of NatureCNN's convolutions")
    convolutions, first = _stack(parts, "Conv2d")
    dense, second = _stack(_parts(module.linear), "Linear")
    is_plain = all(
        (x.padding, x.dilation, x.groups) == ((0, 0), (1, 1), 1)
        and len(set(x.stride)) == len(set(x.kernel_size)) == 1
        for x in parts[::2]
    )
    if not (is_plain and first == second == "relu" and len(dense) == 1):
        refuse("a NatureCNN whose layers have been changed")
    return NatureCNN(convolutions, [x.stride[0] for x in parts[::2]], dense[0])


def _parts(sequence: Any) -> list[Any]:
    _expect(sequence, "torch.nn.Sequential", "a stack of layers")
    return list(sequence)


def _stack(parts: list[Any], kind: str) -> tuple[list[Layer], str]:
    """Returns the layers, and the one activation that follows each."""
    layers, activations = [_layer(x, kind) for x in parts[::2]], set(map(_activation, parts[1::2]))
    if len(parts) % 2 or len(activations) > 1:
        names = ", ".join(type(x).__name__ for x in parts)
        refuse(f"the layers {names}", f"The same activation must follow each {kind}.")
    return layers, activations.pop() if activations else "relu"


def _layer(module: Any, kind: str) -> Layer:
    _expect(module, f"torch.nn.{kind}", "a layer")
    weight = as_array(module.weight)
    return Layer(weight, np.zeros(len(weight)) if module.bias is None else as_array(module.bias))


def _activation(module: Any) -> str:
    kind = type(module).__name__
    options = _OPTIONS.get(kind, {}).items()
    if not (
        kind in _ACTIVATIONS
        and _is(module, f"torch.nn.{kind}")
        and all(getattr(module, name) == value for name, value in options)
    ):
        refuse(
            f"the activation {module!r:.80}",
            "It knows Tanh, ReLU, SiLU, ELU(alpha=1.0) and GELU(approximate='tanh').",
        )
    return _ACTIVATIONS[kind]
