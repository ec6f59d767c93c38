"""Reward functions that were written for TRL's `GRPOTrainer`."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jaxppo._utils.functions import names_taken
from jaxppo._utils.messages import shown
from jaxppo.lm.rewards.functions import OPTIONAL_INPUTS, Call, name_of

_ALSO_GIVEN = tuple(name for name in OPTIONAL_INPUTS if name != "completion_messages")


@dataclasses.dataclass(frozen=True)
class TrlReward:
    function: Callable[..., Any]

    @property
    def __name__(self) -> str:
        return name_of(self.function)

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[str],
        completion_messages: Sequence[Any] | None = None,
        **others: Any,
    ) -> Any:
        chats = completion_messages or [[{"role": "assistant", "content": x}] for x in completions]
        rows = zip(prompts, completions, chats, strict=True)
        replies = [text if isinstance(prompt, str) else chat for prompt, text, chat in rows]
        given = others | {"prompts": prompts, "completions": replies}
        return self.function(**{name: given[name] for name in names_taken(self.function, given)})

    def plan(self, title: str, columns: Collection[str], origin: str) -> Call:
        offered = [*columns, *_ALSO_GIVEN]
        try:
            taken = names_taken(self.function, ["prompts", "completions", *offered])
            inspect.signature(self.function).bind(**dict.fromkeys(taken))
        except TypeError as error:
            raise TypeError(
                f"{title} is called by name, with prompts, completions, {', '.join(_ALSO_GIVEN)} "
                f"and the {origin}' columns, which are {list(columns)}: {error}."
            ) from None
        names = "completion_messages", *(x for x in offered if x in taken)
        return Call(("prompts", "completions"), {name: name for name in names})


def from_trl(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a reward of a function that TRL's `GRPOTrainer` takes, plain or async.

    As there, all arguments are passed by name, and after a chat each completion is a list of
    messages.
    """
    if not callable(function):
        raise TypeError(
            f"from_trl takes one function, and got {shown(function)}. Wrap each of a list, and "
            "give a model as RewardModel(name_or_folder)."
        )
    return function if isinstance(function, TrlReward) else TrlReward(function)
