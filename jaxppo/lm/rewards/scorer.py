"""Scoring completions with reward models, Python functions, or a weighted mix of them."""

import copy
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxppo._utils import functions
from jaxppo._utils.cache_scope import uncached
from jaxppo._utils.messages import shown
from jaxppo.lm.data import Prompt, TokenizationSettings, chats
from jaxppo.lm.rewards.functions import Call, name_of, plan_call
from jaxppo.lm.rewards.reward_model import LoadedRewardModel, RewardModel
from jaxppo.lm.rewards.trl import TrlReward

RewardFunction = Callable[..., Any]
"""(prompts, completions, **columns) -> a number or None for each completion. It may be async."""


@dataclasses.dataclass(frozen=True)
class Weighted:
    """One part of a mix: `reward={"tone": RewardModel(...), "short": Weighted(brevity, 0.1)}`."""

    reward: RewardModel | RewardFunction
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.reward, RewardModel) or callable(self.reward)):
            raise TypeError(
                f"The reward {shown(self.reward)} must be a RewardModel(name_or_folder) or a "
                "function (prompts, completions, **columns); a mix is a list or a dict of them."
            )
        if not isinstance(self.weight, numbers.Real) or not math.isfinite(self.weight):
            raise ValueError(f"A reward's weight is {self.weight!r}; give a finite number.")


RewardPart = RewardModel | RewardFunction | Weighted
Reward = RewardPart | Mapping[str, RewardPart] | Sequence[RewardPart]


class RewardScores(NamedTuple):
    total: np.ndarray
    """float32 [rows]: the weighted sum of the parts that apply, or NaN if none does."""
    parts: dict[str, np.ndarray]
    """Each part's scores before weighting, with NaN for None."""
    truncated: np.ndarray
    """bool [rows]: whether some reward model saw only the end of the row."""


def reward_parts(reward: Reward) -> dict[str, Weighted]:
    """Returns any reward as a checked mix, loading nothing. A lone one is named "score"."""
    if isinstance(reward, list | tuple):
        reward = _named(reward)
    parts: Mapping[str, Any] = reward if isinstance(reward, Mapping) else {"score": reward}
    if not parts or not all(isinstance(name, str) and name for name in parts):
        raise ValueError(f"A reward mix needs at least one part, each named; got {list(parts)}.")
    return {
        name: part if isinstance(part, Weighted) else Weighted(part) for name, part in parts.items()
    }


def _named(parts: Sequence[RewardPart]) -> dict[str, RewardPart]:
    """Names the parts after their functions or models. A second `judge` is `judge_2`."""
    named: dict[str, RewardPart] = {}
    for part in parts:
        inner = part.reward if isinstance(part, Weighted) else part
        stem = Path(inner.model).name if isinstance(inner, RewardModel) else name_of(inner)
        stem = stem.strip("<>") or "score"
        names = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(parts) + 2))
        named[next(name for name in names if name not in named)] = part
    return named


class Scorer:
    """Loads a reward's models once, then scores batches.

    Args:
        reward: a reward model, a function, or a dict or a list of those, each perhaps `Weighted`.
        columns: the names of the prompts' columns. A function gets those that it asks for.
        mesh: this process's devices, over which reward models are split.
        tokenization: the run's settings, which reward models share with the policy.
    """

    def __init__(
        self,
        reward: Reward,
        columns: Collection[str] = (),
        mesh: Mesh | None = None,
        tokenization: TokenizationSettings | None = None,
    ):
        self._parts, self._columns = reward_parts(reward), list(columns)
        self._calls = self._plan_calls(columns, "prompts")
        models = (part.reward for part in self._parts.values())
        self.models = {
            model: LoadedRewardModel(model, mesh, tokenization)
            for model in dict.fromkeys(model for model in models if isinstance(model, RewardModel))
        }

    def for_columns(self, columns: Collection[str], origin: str) -> "Scorer":
        """Returns a scorer for prompts with other columns, which shares the loaded models."""
        scorer = copy.copy(self)
        scorer._calls = self._plan_calls(columns, origin)
        return scorer

    def _plan_calls(self, columns: Collection[str], origin: str) -> dict[str, Call]:
        calls = {}
        for name, part in self._parts.items():
            function, title = part.reward, _title(name, part.reward)
            if isinstance(function, TrlReward):
                calls[name] = function.plan(title, columns, origin)
            elif not isinstance(function, RewardModel):
                calls[name] = plan_call(function, title, columns, origin, self._columns)
        return calls

    def __call__(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[str],
        columns: Mapping[str, Sequence[Any]] | None = None,
        optional: Mapping[str, Any] | None = None,
    ) -> RewardScores:
        """Scores a batch. `optional` has `OPTIONAL_INPUTS`, and any `first_messages`."""
        conversations = (optional or {}).get("completion_messages")
        values = {
            "completion_messages": [[chats.assistant(x)] for x in completions],
            **(optional or {}),
            **(columns or {}),
            "prompts": prompts,
            "completions": completions,
        }
        truncated, running, parts = np.zeros(len(prompts), bool), {}, {}
        try:
            # Async functions all start before any is waited for.
            for name, part in self._parts.items():
                if isinstance(part.reward, RewardModel):
                    model, read = self.models[part.reward], (prompts, completions)
                    if conversations is not None:
                        firsts = (optional or {})["first_messages"]
                        read = firsts, list(map(model.readable, firsts, conversations))
                    scores, was_truncated = model.score(*read)
                    truncated |= was_truncated
                else:
                    call = uncached(self._calls[name].__call__)
                    scores = call(part.reward, functools.partial(_own_copy, values))
                running[name] = functions.awaited(scores)
            for name, part in self._parts.items():
                scores = running[name].result()
                parts[name] = _checked(_title(name, part.reward), scores, prompts, completions)
        except TypeError as error:  # As from indexing text, where TRL gives a chat's messages.
            is_plain = not isinstance(part.reward, RewardModel | TrlReward)
            if is_plain and not all(isinstance(prompt, str) for prompt in prompts):
                error.add_note("Completions are text. For TRL's messages, use lm.from_trl(f).")
            raise
        finally:
            for future in running.values():
                future.cancel()
        total = np.zeros(len(prompts), np.float32)
        for name, part in self._parts.items():
            total += np.float32(part.weight) * np.nan_to_num(parts[name])
        total[np.isnan(list(parts.values())).all(axis=0)] = np.nan
        return RewardScores(total, parts, truncated)


def _title(name: str, reward: RewardModel | RewardFunction) -> str:
    shown = reward.model if isinstance(reward, RewardModel) else name_of(reward)
    return f"The reward {name!r} ({shown})"


def _own_copy(values: Mapping[str, Any], name: str) -> Any:
    """Copies an input, because a function may well append the completion to a chat."""
    if name in ("prompts", "completion_messages", "completion_ids"):
        return [copy.deepcopy(list(x)) if isinstance(x, list) else x for x in values[name]]
    return list(values[name]) if isinstance(values[name], Iterable) else values[name]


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
        if value is not None and not (
            isinstance(value, numbers.Real) and abs(float(value)) <= largest
        ):
            raise ValueError(
                f"{title} returned {value!r:.100} for the prompt {prompt!r:.200} with the "
                f"completion {completion!r:.200}. Every score must be one finite number, or None."
            )
    return np.array(values, np.float32)
