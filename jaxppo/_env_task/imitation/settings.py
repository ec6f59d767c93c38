"""The settings of behaviour cloning."""

import dataclasses
from typing import Any

from jaxppo._config.fields import (
    NON_NEGATIVE,
    POSITIVE,
    Checked,
    Limit,
    refuse_unused,
    set_aside,
    setting,
)
from jaxppo._config.importing import import_named
from jaxppo._utils.messages import shown
from jaxppo.types import Schedule

ARRAYS = ("observations", "actions", "action_masks", "episode_ends")


def _import_function(value: Any, _: Any) -> Any:
    return import_named(value)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Imitation(Checked):
    """Fits the actor to demonstrations: `observations` and `actions`, or those of an `expert`."""

    observations: Any = setting(None, "As the env gives them: a list, or arrays [steps, ...].")
    actions: Any = setting(None, "As the env takes them, [steps, ...].")
    action_masks: Any = setting(None, "The actions that were allowed at each step.")
    episode_ends: Any = setting(None, "True on each episode's last step; for recurrent networks.")
    expert: Any = setting(
        None,
        "A function of an observation, or of that and its env; an Agent; or an object whose act "
        "takes a batch.",
        read=_import_function,
    )
    demonstrations: Any = setting(
        None,
        "A function that loads observations, actions and any masks and ends, as a dict.",
        read=_import_function,
    )
    steps: int = setting(50_000, "How many steps the expert plays.", POSITIVE, most=100_000_000)
    epochs: int = setting(10, "Passes over the demonstrations.", POSITIVE, most=1_000_000)
    batch_size: int = setting(256, "Demonstrated steps in each gradient step.", POSITIVE)
    learning_rate: float = setting(3e-3, "Adam's initial rate; it falls linearly to 0.", POSITIVE)
    on_weight: float = setting(1.0, "The weight of MultiBinary bits that are on.", POSITIVE)
    off_target: float = setting(
        0.0,
        "The probability to which MultiBinary bits that are off are fitted, for exploration.",
        Limit("from 0 to below 0.5", lambda x: 0 <= x < 0.5),
    )
    kl_coef: float | Schedule = setting(
        0.0, "The weight in PPO's loss of the KL to the imitated policy.", NON_NEGATIVE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expert is not None:
            set_aside(self, "demonstrations")
        given = [name for name in (*ARRAYS, "demonstrations") if getattr(self, name) is not None]
        if self.demonstrations is not None and (given[1:] or not callable(self.demonstrations)):
            raise ValueError(
                "demonstrations must be a function that returns the observations and actions, in "
                "place of those fields."
            )
        if self.expert is None:
            if not ({"observations", "actions"} <= set(given) or self.demonstrations):
                raise ValueError("Imitation needs both observations and actions, or an expert.")
            refuse_unused(self, "there is no expert", "steps")
        elif given:
            raise ValueError(f"Imitation has both an expert and {given[0]}; give one of the two.")
        elif not (callable(self.expert) or hasattr(self.expert, "act")):
            raise ValueError(
                f"expert is {shown(self.expert)}, but must be a function from an observation to an "
                "action, or an agent such as jaxppo.load returns."
            )
