"""The fields of an RLHF run, and their checks."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from jaxppo import losses
from jaxppo._config.fields import NON_NEGATIVE, POSITIVE, refuse_unused, setting, with_default
from jaxppo._config.ppo_settings import PPOSettings, check_split
from jaxppo._config.settings import Settings
from jaxppo.lm.data import MAX_COUNT, MAX_TOKENS_PER_ROLLOUT, ROWS, TOKENS
from jaxppo.lm.models import by_layer
from jaxppo.lm.rewards import RewardModel, Weighted, read_reward, reward_parts, reward_to_table
from jaxppo.lm.stages import groups, mixing, recipes, sampling
from jaxppo.lm.stages.agent import LanguageAgent
from jaxppo.lm.stages.model_settings import ModelSettings
from jaxppo.lm.stages.rollouts import ENV_PART
from jaxppo.method import heads_of
from jaxppo.types import Schedule

_ADVANTAGES = {
    "grpo": groups.grpo_advantage,
    "rloo": groups.rloo_advantage,
    "reinforce++": groups.reinforce_advantage,
}
_COMPARING = (groups.grpo_advantage, groups.rloo_advantage, groups.dr_grpo_advantage)
_EVALUATION_FIELDS = ("eval_every", "eval_samples", "eval_temperature", "eval_top_k", "eval_top_p")
_MOST_REDRAWS = 1000
_CRITIC_FIELDS = (
    *("critic", "critic_learning_rate", "critic_warmup"),
    *("value_coef", "value_clip", "gamma", "gae_lambda"),
)


def _passes_rows_on(config: Any, rows: Any) -> bool:
    """Returns whether the rows have columns, which a user's reward or env is given."""
    has_columns = isinstance(rows, list | tuple) and any(isinstance(x, Mapping) for x in rows)
    own_reward = config.reward is not None and reward_to_table(config.reward) is None
    return has_columns and (own_reward or config.env is not None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLHFSettings(Settings[LanguageAgent], PPOSettings, ModelSettings, sampling.TurnSettings):
    prompts: str | os.PathLike[str] | Any | None = setting(
        None,
        "A file or a pattern. Optional with an env. In Python also several, a DataFrame, or "
        "a sequence of texts, chats or rows.",
        private=_passes_rows_on,
        free_on_resume=True,
    )
    reward: RewardModel | Any = setting(
        None,
        "A RewardModel, a function (prompts, completions, **columns), or a list or dict of those.",
        read=read_reward,
    )
    prompt_column: str | None = setting(
        None, "The column that holds the prompt. None: as the row's layout has it."
    )

    iterations: int = setting(
        100, "The budget, in rollouts.", POSITIVE, most=MAX_COUNT, free_on_resume=True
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
        "A longer chat is left out, and a longer text keeps its end. None: the model's room.",
        POSITIVE,
        most=TOKENS,
    )
    max_new_tokens: int = setting(
        32,
        "The length limit of a completion, with all its turns and their answers.",
        POSITIVE,
        most=TOKENS,
    )
    temperature: float = setting(1.0, "Of the policy and the reference alike.", POSITIVE)
    stop_tokens: tuple[str | int, ...] = setting(
        (), "Tokens that end a completion, besides the model's own end tokens.", NON_NEGATIVE
    )
    stop_strings: tuple[str, ...] = setting((), "Texts that end a completion, and stay part of it.")
    ignore_eos: bool = setting(False, "Generate on past the model's own end tokens.")

    algorithm: Literal["ppo", "grpo", "rloo", "reinforce++"] = setting(
        "ppo", "Only ppo has a critic. grpo and rloo compare the completions of a group."
    )
    clip_high: float | Schedule | None = setting(
        None, "The ratio is clipped above at 1 plus this, as in DAPO. None: clip.", POSITIVE
    )
    ratio: recipes.Ratio = setting("token", "sequence gives a completion one ratio, as in GSPO.")
    average: recipes.Average = setting(
        "token",
        "Average the loss over tokens or completions, or divide by a constant, as Dr. GRPO does.",
    )
    drop_unfinished: bool = setting(False, "Do not train on completions that hit a limit.")
    redraws: int = setting(
        0,
        "The most extra batches that are drawn to replace groups of equal scores, as in DAPO.",
        NON_NEGATIVE,
        most=_MOST_REDRAWS,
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

    eval_prompts: str | int | os.PathLike[str] | Any | None = setting(
        None,
        "Held-out prompts, in any form that prompts takes, or how many episodes of the env.",
        private=_passes_rows_on,
        free_on_resume=True,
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

    eval_temperature: float | None = setting(
        None, "For evaluation; 0 is greedy. None: temperature.", NON_NEGATIVE, free_on_resume=True
    )
    eval_top_k: int | None = setting(
        None, "Evaluation samples from the k likeliest tokens.", POSITIVE, free_on_resume=True
    )
    eval_top_p: float | None = setting(
        None,
        "Evaluation samples from the likeliest tokens that hold this share.",
        sampling.TOP_P,
        free_on_resume=True,
    )
    save_completions: bool = setting(
        False, "Write each completion and its scores to completions.jsonl.", free_on_resume=True
    )

    epochs: int = with_default(PPOSettings, "epochs", 2)
    minibatches: int = with_default(PPOSettings, "minibatches", 2)
    learning_rate: float | Schedule = with_default(PPOSettings, "learning_rate", 3e-5)
    max_grad_norm: float | Schedule | None = with_default(PPOSettings, "max_grad_norm", 1.0)
    target_kl: float | Schedule | None = with_default(PPOSettings, "target_kl", 0.2)
    gamma: float | Schedule = with_default(PPOSettings, "gamma", 1.0)
    value_coef: float | Schedule = with_default(PPOSettings, "value_coef", 0.1)
    normalize_advantages: bool | None = setting(  # type: ignore[assignment]
        None, "Give each rollout's advantages mean 0 and std 1. None: for ppo and reinforce++."
    )

    @classmethod
    def _explain_names(cls, names: Iterable[str]) -> None:
        names = list(names)
        if unsupported := [name for name in names if name in ("top_k", "top_p", "min_p")]:
            raise TypeError(
                f"{unsupported[0]} is not supported: training samples from the whole distribution, "
                "so that PPO's ratio and the KL are right. Lower temperature instead. Evaluation "
                "has eval_top_k and eval_top_p."
            )
        super()._explain_names(name for name in names if name != "tools")

    def __post_init__(self) -> None:
        for name in ("stop_tokens", "stop_strings"):
            if isinstance(text := getattr(self, name), str):
                object.__setattr__(self, name, (text,))
        if self.env and isinstance(self.eval_prompts, str) and self.eval_prompts.isdecimal():
            object.__setattr__(self, "eval_prompts", int(self.eval_prompts))  # As a flag gives it.
        super().__post_init__()
        sampling.check_stop_strings(self.stop_strings)
        self._check_task()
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
            refuse_unused(self, "eval_prompts is None", *_EVALUATION_FIELDS)
        if self.eval_temperature == 0:
            refuse_unused(self, "eval_temperature is 0", "eval_top_k", "eval_top_p")
        if self.supervised_data is None:
            refuse_unused(self, "supervised_data is None", "supervised_coef")

    def _check_task(self) -> None:
        missing = [name for name in ("prompts", "reward") if getattr(self, name) is None]
        if missing and self.env is None:
            raise TypeError(f"RLHFConfig needs {' and '.join(missing)}, or else an env.")
        if ENV_PART in reward_parts_of(self) and self.env is not None:
            raise ValueError(f"reward has a part {ENV_PART!r}, the name of the env's reward.")
        if self.tools and "tools" in self.chat_template_kwargs:
            raise ValueError("tools writes its own schemas; take them out of chat_template_kwargs.")
        if self.env is None and not self.tools:
            refuse_unused(self, "there is no env and there are no tools", "max_turns")
        if not self.tools:
            refuse_unused(self, "there are no tools", "tool_timeout")

    def _check_algorithm(self) -> None:
        if "policy" in self.loss_terms:
            refuse_unused(self, "loss_terms replaces 'policy'", "clip_high", "ratio", "average")
        if self.group_size == 1:
            refuse_unused(self, "group_size is 1, so a group's scores are always equal", "redraws")
        if self.algorithm != "ppo":
            refuse_unused(self, f"{self.algorithm} has no critic", *_CRITIC_FIELDS)
        elif self.advantage is not None:
            refuse_unused(self, "advantage replaces GAE", "gamma")
        compares = (self.advantage or _ADVANTAGES.get(self.algorithm)) in _COMPARING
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
        if self.clip_high is not None:
            own["clip_high"] = self.clip_high
        if self.supervised_data is not None:
            own["supervised_coef"] = self.supervised_coef
        return {name: x for name, x in coefficients.items() if name not in unused} | own

    def _terms(self) -> dict[str, losses.Term]:
        terms = super()._terms()
        if self.algorithm != "ppo" and "value" not in self.loss_terms:
            del terms["value"]
        if surrogate := _surrogate(self):
            terms["policy"] = losses.Term(surrogate, per_step=True)
        if "policy" not in self.loss_terms:
            terms["policy"] = recipes.averaged(terms["policy"], self.average)
        if self.algorithm == "grpo":
            reference = groups.reference_term(self.kl_estimator or "k3")
            terms.setdefault("reference", recipes.averaged(reference, self.average))
        if self.supervised_data is not None:
            terms.setdefault("supervised", losses.Term(mixing.Likelihood(), "supervised_coef"))
        return terms


def reward_parts_of(config: RLHFSettings) -> dict[str, Weighted]:
    return {} if config.reward is None else reward_parts(config.reward)


def _surrogate(config: RLHFSettings) -> recipes.Surrogate | None:
    """Returns the policy's loss, or None if PPO's own will do."""
    if config.clip_high is None and config.ratio == "token":
        return None
    high = "clip" if config.clip_high is None else "clip_high"
    return recipes.Surrogate(config.ratio, "clip", high, "dual_clip" if config.dual_clip else None)


def may_read_reference(config: RLHFSettings) -> bool:
    """Returns whether a schedule or a user's code could read the reference while `kl_coef` is 0."""
    code = any(config.loss_terms.values()) or config.advantage or config.methods or config.callbacks
    return bool(code) or callable(config.kl_coef)


def learner_fields(config: RLHFSettings) -> dict[str, Any]:
    """Returns the learner's fields that differ from those for control."""
    normalize, surrogate = config.normalize_advantages, _surrogate(config)
    usually = config.algorithm in ("ppo", "reinforce++")
    return {
        "advantage": config.advantage or _ADVANTAGES.get(config.algorithm),
        "normalize_advantages": usually if normalize is None else normalize,
        "is_clipped": surrogate and surrogate.is_clipped,
        "micro_batches": 1,  # The policy's budget takes them in.
        **({"optimizer": by_layer(config.optimizer)} if config.optimizer else {}),
    }
