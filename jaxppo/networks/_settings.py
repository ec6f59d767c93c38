"""The settings of an `ActorCritic`, and their checks."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from gymnasium import spaces

from jaxppo._config.fields import POSITIVE, Checked, Limit, refuse_unused, setting
from jaxppo._python_envs import MASK_KEY, leaves
from jaxppo._utils.messages import shown
from jaxppo.distributions import MAX_LOG_STD, MIN_LOG_STD
from jaxppo.networks._specs import DType, Network, Recurrent
from jaxppo.networks.normalizer import MAX_STANDARD_DEVIATIONS

LOG_STD = Limit(f"from {MIN_LOG_STD} to {MAX_LOG_STD}", lambda x: MIN_LOG_STD <= x <= MAX_LOG_STD)
_RESERVED_EXTRAS = ("distribution", MASK_KEY, "reference_log_prob")


@dataclasses.dataclass(frozen=True)
class Head(Checked):
    """An extra output: a linear layer on a trunk's features, which only your loss terms train."""

    shape: tuple[int, ...] = setting((), "The shape of one step's output.", POSITIVE, most=2**24)
    on: Literal["actor", "critic"] = setting("critic", "Whose features it reads.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicySettings(Checked):
    """Checks the arguments of `ActorCritic`."""

    network: Network
    critic_network: Network | None = None
    shared_trunk: bool
    normalize_observations: bool
    observation_clip: float = setting(MAX_STANDARD_DEVIATIONS, "", POSITIVE)
    unnormalized_keys: tuple[str, ...] = ()
    initial_log_std: float | tuple[float, ...] = setting(0.0, "", LOG_STD)
    state_dependent_std: bool = False
    squash_actions: bool = False
    scale_actions: bool = True
    critic_only_keys: tuple[str, ...] = ()
    heads: Mapping[str, Head]
    huge_bounds: bool
    dtype: DType = "float32"
    value_gain: float = setting(1.0, "", POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads(self.heads)
        refuse_unused_scaling(self)
        if self.shared_trunk:
            refuse_unused(self, "with shared_trunk both see the same", "critic_only_keys")
            refuse_unused(self, "with shared_trunk there is one network", "critic_network")


def refuse_unused_scaling(settings: Any) -> None:
    """Refuses options for scaling in a `Config` or `PolicySettings` that they would not affect."""
    if settings.squash_actions:
        refuse_unused(settings, "squash_actions always scales to the bounds", "scale_actions")
    if not settings.normalize_observations:
        reason = "normalize_observations is False"
        refuse_unused(settings, reason, "observation_clip", "unnormalized_keys")


def has_memory(settings: Any) -> bool:
    """Returns whether the actor or the critic of a `Config` or `PolicySettings` is recurrent."""
    return any(isinstance(x, Recurrent) for x in (settings.network, settings.critic_network))


def unused_options(action_space: Any) -> tuple[str, ...]:
    """Names the settings that have no effect on this action space."""
    has_box = any(isinstance(leaf, spaces.Box) for leaf in leaves(action_space))
    return (
        ()
        if has_box
        else ("initial_log_std", "state_dependent_std", "squash_actions", "scale_actions")
    )


def refuse_unused_options(settings: Any, action_space: Any) -> Any:
    """Refuses unused options in a `Config` or `PolicySettings`, and returns the one to use."""
    reason = f"the actions are {action_space}, not a Box and with none inside"
    return refuse_unused(settings, reason, *unused_options(action_space))


def check_heads(heads: Mapping[str, Head]) -> None:
    for name, head in heads.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"heads has the name {name!r}; use letters, digits and underscores.")
        if name in _RESERVED_EXTRAS or name.startswith("next_"):
            raise ValueError(
                f"heads has the name {name!r}, but a batch's extras already use "
                f"{', '.join(_RESERVED_EXTRAS)} and names that start with next_. Choose another."
            )
        if not isinstance(head, Head):
            raise ValueError(f"heads[{name!r}] is {shown(head)}, but must be a networks.Head.")
