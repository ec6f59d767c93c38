"""The fields of an RLHF run, and their checks."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Literal

from jaxppo import losses
from jaxppo._common import NON_NEGATIVE, POSITIVE, refuse_unused, setting, with_default
from jaxppo._configs import PPOSettings, Settings, check_split
from jaxppo.lm.data import COUNT, MAX_TOKENS_PER_ROLLOUT, ROWS, TOKENS
from jaxppo.lm.rewards import RewardModel, read_reward, reward_parts
from jaxppo.lm.stages import groups, mixing
from jaxppo.lm.stages.agent import LanguageAgent
from jaxppo.lm.stages.model_settings import ModelSettings
from jaxppo.method import heads_of
from jaxppo.types import Schedule

_GROUP_ADVANTAGES = {"grpo": groups.grpo_advantage, "rloo": groups.rloo_advantage}
_CRITIC_FIELDS = (
    *("critic", "critic_learning_rate", "critic_warmup"),
    *("value_coef", "value_clip", "gamma", "gae_lambda"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLHFSettings(Settings[LanguageAgent], PPOSettings, ModelSettings):
    prompts: str | os.PathLike[str] | Any = setting(
        dataclasses.MISSING,
        "A file, a pattern, several, a DataFrame, or a sequence of texts, chats or rows.",
        free_on_resume=True,
    )
    reward: RewardModel | Any = setting(
        dataclasses.MISSING,
        "A RewardModel, a function (prompts, completions, **columns), or a dict of those.",
        read=read_reward,
    )
    prompt_column: str | None = setting(
        None, "The column that holds the prompt. None: prompt, messages or text."
    )

    iterations: int = setting(
        100, "The budget, in rollouts.", POSITIVE, most=COUNT, free_on_resume=True
    )
    batch_size: int = setting(
        32, "Completions in each rollout, over all devices.", POSITIVE, most=ROWS
    )
    group_size: int = setting(1, "Completions of each prompt in a rollout.", POSITIVE, most=ROWS)
    generation_batch_size: int | None = setting(
        None,
        "Completions generated at once. None: batch_size.",
        POSITIVE,
        most=ROWS,
        free_on_resume=True,
    )
    max_prompt_tokens: int | None = setting(
        None,
        "Longer prompts keep their end. None: 512, if the model has the room.",
        POSITIVE,
        most=TOKENS,
    )
    max_new_tokens: int = setting(32, "The length limit of a completion.", POSITIVE, most=TOKENS)
    temperature: float = setting(1.0, "Of the policy and the reference alike.", POSITIVE)
    stop_tokens: tuple[str | int, ...] = setting(
        (), "Tokens that end a completion, besides the model's own end tokens.", NON_NEGATIVE
    )
    ignore_eos: bool = setting(False, "Generate on past the model's own end tokens.")

    algorithm: Literal["ppo", "grpo", "rloo"] = setting(
        "ppo", "grpo and rloo have no critic: they compare the completions of a group."
    )
    critic: Literal["shared", "separate"] | RewardModel = setting(
        "shared", "A value head on the policy, a copy of the policy, or a decoder RewardModel."
    )
    kl_coef: float | Schedule = setting(
        0.05, "The weight of the KL from the reference.", NON_NEGATIVE
    )
    kl_estimator: losses.KLEstimator | None = setting(None, "None: k3 for grpo, else k1.")
    adaptive_kl_target: float | None = setting(
        None, "Steer kl_coef towards this KL, in nats a completion. None: it is fixed.", POSITIVE
    )
    adaptive_kl_horizon: int = setting(
        10_000, "Completions over which kl_coef changes by about a fifth at most.", POSITIVE
    )
    unfinished_penalty: float = setting(
        0.0, "Taken off the score of a completion that hit the length limit.", NON_NEGATIVE
    )
    center_scores: bool = setting(False, "Subtract the scores' running mean.")
    scale_scores: bool = setting(False, "Divide by the scores' running standard deviation.")
    score_clip: float | None = setting(None, "Then clip scores to plus or minus this.", POSITIVE)

    supervised_data: str | os.PathLike[str] | Any | None = setting(
        None,
        "Data as SFTConfig takes it. Each completion brings one row, for the term `supervised`.",
        free_on_resume=True,
    )
    supervised_coef: float | Schedule = setting(1.0, "The weight of that term.", NON_NEGATIVE)

    eval_prompts: str | os.PathLike[str] | Any | None = setting(
        None, "Held-out prompts, in any form that prompts takes.", free_on_resume=True
    )
    eval_samples: int = setting(
        1, "Completions of each held-out prompt.", POSITIVE, most=ROWS, free_on_resume=True
    )
    eval_every: int | None = setting(
        None,
        "Iterations between evaluations on eval_prompts. None: only after the last.",
        POSITIVE,
        free_on_resume=True,
    )

    epochs: int = with_default(PPOSettings, "epochs", 2)
    minibatches: int = with_default(PPOSettings, "minibatches", 2)
    learning_rate: float | Schedule = with_default(PPOSettings, "learning_rate", 3e-5)
    max_grad_norm: float | Schedule | None = with_default(PPOSettings, "max_grad_norm", 1.0)
    target_kl: float | Schedule | None = with_default(PPOSettings, "target_kl", 0.2)
    gamma: float | Schedule = with_default(PPOSettings, "gamma", 1.0)
    value_coef: float | Schedule = with_default(PPOSettings, "value_coef", 0.1)
    normalize_advantages: bool | None = setting(  # type: ignore[assignment]
        None, "Give each rollout's advantages mean 0 and std 1. None: only for ppo."
    )

    @classmethod
    def _explain_names(cls, names: Iterable[str]) -> None:
        names = list(names)
        if cut := next((name for name in names if name in ("top_k", "top_p", "min_p")), None):
            raise TypeError(
                f"{cut} is not supported: training samples from the whole distribution, so that "
                "PPO's ratio and the KL are right. Lower temperature instead."
            )
        super()._explain_names(names)

    def __post_init__(self) -> None:
        if isinstance(self.stop_tokens, str):
            object.__setattr__(self, "stop_tokens", (self.stop_tokens,))
        super().__post_init__()
        reward_parts(self.reward)
        if heads := heads_of(self.methods, {}):
            raise ValueError(
                f"methods need the heads {list(heads)}, but a language model has none."
            )
        if self.batch_size * self.max_new_tokens > MAX_TOKENS_PER_ROLLOUT:
            raise ValueError(
                f"batch_size is {self.batch_size:,} and max_new_tokens is {self.max_new_tokens:,}, "
                f"but the limit is {MAX_TOKENS_PER_ROLLOUT:,} tokens in a rollout."
            )
        if self.batch_size % self.group_size:
            raise ValueError(
                f"batch_size is {self.batch_size}, but counts completions, and so must be a "
                f"multiple of group_size={self.group_size}."
            )
        if (self.generation_batch_size or 0) > self.batch_size:
            raise ValueError(
                f"generation_batch_size is {self.generation_batch_size}, but a rollout has only "
                f"batch_size={self.batch_size} completions."
            )
        check_split(self, self.batch_size, "completions (batch_size)")
        self._check_algorithm()
        self._check_kl()
        if self.eval_prompts is None:
            refuse_unused(self, "eval_prompts is None", "eval_every", "eval_samples")
        if self.supervised_data is None:
            refuse_unused(self, "supervised_data is None", "supervised_coef")

    def _check_algorithm(self) -> None:
        if self.algorithm != "ppo":
            refuse_unused(self, f"{self.algorithm} has no critic", *_CRITIC_FIELDS)
        elif self.advantage is not None:
            refuse_unused(self, "advantage replaces GAE", "gamma")
        compares = (self.advantage or _GROUP_ADVANTAGES.get(self.algorithm)) in (
            _GROUP_ADVANTAGES.values()
        )
        if compares and self.group_size == 1:
            raise ValueError(
                "group_size is 1, but grpo and rloo compare the completions of one prompt. "
                "Use 2 or more, such as 8."
            )

    def _check_kl(self) -> None:
        if self.algorithm == "grpo" and self.kl_estimator == "k1":
            raise ValueError(
                "kl_estimator is 'k1', but grpo's KL is a loss, where the gradient of k1 averages "
                "to 0. Use 'k2' or 'k3'."
            )
        if self.kl_coef == 0:
            refuse_unused(self, "kl_coef is 0", "adaptive_kl_target", "kl_estimator")
        if self.adaptive_kl_target is None:
            refuse_unused(self, "adaptive_kl_target is None", "adaptive_kl_horizon")
        elif callable(self.kl_coef):
            raise ValueError("adaptive_kl_target steers kl_coef, which must then be a number.")
        elif self.adaptive_kl_horizon < self.batch_size:
            raise ValueError(
                f"adaptive_kl_horizon is {self.adaptive_kl_horizon}, but counts completions, and "
                f"so must be at least batch_size={self.batch_size}."
            )

    @property
    def planned_iterations(self) -> int:
        return self.iterations

    def _own_coefficients(self) -> dict[str, Any]:
        coefficients = super()._own_coefficients()
        unused = _CRITIC_FIELDS if self.algorithm != "ppo" else ("gamma",) * bool(self.advantage)
        own = {"kl_coef": self.kl_coef} if self.adaptive_kl_target is None else {}
        if self.supervised_data is not None:
            own["supervised_coef"] = self.supervised_coef
        return {name: x for name, x in coefficients.items() if name not in unused} | own

    def _terms(self) -> dict[str, losses.Term]:
        terms = super()._terms()
        if self.algorithm != "ppo" and "value" not in self.loss_terms:
            del terms["value"]
        if self.algorithm == "grpo":
            terms.setdefault("reference", groups.reference_term(self.kl_estimator or "k3"))
        if self.supervised_data is not None:
            terms.setdefault("supervised", losses.Term(mixing.Likelihood(), "supervised_coef"))
        return terms


def may_read_reference(config: RLHFSettings) -> bool:
    """Whether a schedule, or users' code, could need it while `kl_coef` is 0."""
    code = any(config.loss_terms.values()) or config.advantage or config.methods or config.callbacks
    return bool(code) or callable(config.kl_coef)


def advantage_fields(config: RLHFSettings) -> dict[str, Any]:
    """The learner's fields that follow from the algorithm."""
    normalize = config.normalize_advantages
    return {
        "advantage": config.advantage or _GROUP_ADVANTAGES.get(config.algorithm),
        "normalize_advantages": config.algorithm == "ppo" if normalize is None else normalize,
    }
