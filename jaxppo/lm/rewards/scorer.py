"""Scoring completions with reward models, Python functions, or a weighted mix of them."""

import copy
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxppo.lm.data import Prompt, Reading
from jaxppo.lm.rewards.functions import Call, plan_call
from jaxppo.lm.rewards.reward_model import LoadedRewardModel, RewardModel

RewardFunction = Callable[..., Any]
"""(prompts, completions, **columns) -> one number for each completion."""


@dataclasses.dataclass(frozen=True)
class Weighted:
    """One part of a mix: `reward={"tone": RewardModel(...), "short": Weighted(brevity, 0.1)}`."""

    reward: RewardModel | RewardFunction
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.reward, RewardModel) or callable(self.reward)):
            raise TypeError(
                f"The reward {self.reward!r:.100} must be a RewardModel(name_or_folder) or a "
                "function (prompts, completions, **columns); a mix is a dict of them by name."
            )
        if not isinstance(self.weight, numbers.Real) or not math.isfinite(self.weight):
            raise ValueError(f"A reward's weight is {self.weight!r}; give a finite number.")


RewardPart = RewardModel | RewardFunction | Weighted
Reward = RewardPart | Mapping[str, RewardPart]


class RewardScores(NamedTuple):
    total: np.ndarray
    """float32 [rows]: the weighted sum."""
    parts: dict[str, np.ndarray]
    """Each part's scores before weighting."""
    truncated: np.ndarray
    """bool [rows]: whether some reward model saw only the end of the row."""


def reward_parts(reward: Reward) -> dict[str, Weighted]:
    """Any reward as a checked mix, with nothing loaded. A lone reward is named "score"."""
    parts = reward if isinstance(reward, Mapping) else {"score": reward}
    if not parts or not all(isinstance(name, str) and name for name in parts):
        raise ValueError(f"A reward mix needs at least one part, each named; got {list(parts)}.")
    return {
        name: part if isinstance(part, Weighted) else Weighted(part) for name, part in parts.items()
    }


class Scorer:
    """Loads a reward's models once, then scores batches.

    Args:
        reward: a reward model, a function, or a dict of those, each perhaps `Weighted`.
        columns: the names of the prompts' columns. A function gets those that it asks for.
        mesh: this process's devices, over which reward models are split.
        reading: the run's, which reward models share with the policy.
    """

    def __init__(
        self,
        reward: Reward,
        columns: Collection[str] = (),
        mesh: Mesh | None = None,
        reading: Reading | None = None,
    ):
        self._parts, self._columns = reward_parts(reward), list(columns)
        self._calls = self._plan_calls(columns, "prompts")
        models = (part.reward for part in self._parts.values())
        self.models = {
            model: LoadedRewardModel(model, mesh, reading)
            for model in dict.fromkeys(model for model in models if isinstance(model, RewardModel))
        }

    def for_columns(self, columns: Collection[str], origin: str) -> "Scorer":
        """A scorer for other prompts, which shares the loaded models."""
        scorer = copy.copy(self)
        scorer._calls = self._plan_calls(columns, origin)
        return scorer

    def _plan_calls(self, columns: Collection[str], origin: str) -> dict[str, Call]:
        return {
            name: plan_call(part.reward, _title(name, part.reward), columns, origin, self._columns)
            for name, part in self._parts.items()
            if not isinstance(part.reward, RewardModel)
        }

    def __call__(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[str],
        columns: Mapping[str, Sequence[Any]] | None = None,
    ) -> RewardScores:
        parts = {}
        total, truncated = np.zeros(len(prompts), np.float32), np.zeros(len(prompts), bool)
        for name, part in self._parts.items():
            if isinstance(part.reward, RewardModel):
                scores, cut = self.models[part.reward].score(prompts, completions)
                truncated |= cut
            else:
                values = {**(columns or {}), "prompts": prompts, "completions": completions}
                scores = self._calls[name](part.reward, functools.partial(_own_copy, values))
            parts[name] = _checked(_title(name, part.reward), scores, prompts, completions)
            total += np.float32(part.weight) * parts[name]
        return RewardScores(total, parts, truncated)


def _title(name: str, reward: RewardModel | RewardFunction) -> str:
    if isinstance(reward, RewardModel):
        return f"The reward {name!r} ({reward.model})"
    return f"The reward {name!r} ({getattr(reward, '__name__', type(reward).__name__)})"


def _own_copy(values: Mapping[str, Sequence[Any]], name: str) -> list[Any]:
    """Appending the completion to a chat is a natural thing for a function to do."""
    if name == "prompts":
        return [x if isinstance(x, str) else copy.deepcopy(list(x)) for x in values[name]]
    return list(values[name])


def _checked(
    title: str, returned: Any, prompts: Sequence[Prompt], completions: Sequence[str]
) -> np.ndarray:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != len(prompts):
        got = f"{len(values)} scores" if isinstance(values, list | tuple) else f"{values!r:.100}"
        raise ValueError(
            f"{title} returned {got} for {len(prompts)} completions, the first for the prompt "
            f"{prompts[0]!r:.200}. Return a list with one number for each."
        )
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    largest = float(np.finfo(np.float32).max)
    for value, prompt, completion in zip(values, prompts, completions, strict=True):
        if not (isinstance(value, numbers.Real) and abs(float(value)) <= largest):
            raise ValueError(
                f"{title} returned {value!r:.100} for the prompt {prompt!r:.200} with the "
                f"completion {completion!r:.200}. Every score must be one finite number."
            )
    return np.array(values, np.float32)
