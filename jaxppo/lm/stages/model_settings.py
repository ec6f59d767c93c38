"""The fields that every stage has for its model."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from jaxppo._config.fields import POSITIVE, Checked, setting
from jaxppo.lm.data import TOKENS, chats
from jaxppo.lm.models import LoRA

# What TRL calls our fields, for the error of someone who tries those names.
_TRL_NAMES = {
    "kl_coef": ("beta", "init_kl_coef"),
    "group_size": ("num_generations",),
    "eval_samples": ("num_generations_eval",),
    "max_new_tokens": ("max_completion_length", "response_length"),
    "max_prompt_tokens": ("max_prompt_length",),
    "reward": ("reward_funcs", "reward_weights", "reward_model"),
    "epochs": ("num_iterations", "ppo_epochs", "num_ppo_epochs"),
    "iterations": ("max_steps", "steps", "total_episodes", "num_train_epochs"),
    "minibatches": ("steps_per_generation", "mini_batch_size", "num_mini_batches"),
    "batch_size": ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "clip": ("epsilon", "cliprange"),
    "clip_high": ("epsilon_high",),
    "value_clip": ("cliprange_value",),
    "value_coef": ("vf_coef",),
    "gae_lambda": ("lam",),
    "average": ("loss_type",),
    "ratio": ("importance_sampling_level",),
    "drop_unfinished": ("mask_truncated_completions",),
    "unfinished_penalty": ("missing_eos_penalty",),
    "max_turns": ("max_tool_calling_iterations",),
    "env": ("environment_factory",),
    "save_completions": ("log_completions",),
    "remat": ("gradient_checkpointing",),
    "anneal_learning_rate": ("lr_scheduler_type",),
    "lora": ("peft_config",),
    "run_dir": ("output_dir",),
    "dtype": ("bf16",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(Checked):
    # A resumed run compares the weights and the data themselves, so their files may move.
    model: str | os.PathLike[str] = setting(
        dataclasses.MISSING,
        "A hub name, a folder or an earlier run to start from. Any reference model is this too.",
        free_on_resume=True,
    )
    revision: str | None = setting(
        None,
        "A hub model's branch, tag or commit, or a run's checkpoint. None: main, or the latest.",
        free_on_resume=True,
    )
    chat_template_kwargs: Mapping[str, Any] = setting(
        {}, "Arguments of the chat template, such as enable_thinking. A row may override them."
    )
    lora: LoRA | None = setting(None, "Train adapters. None: train all weights.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto",
        "Of the matrix products and the frozen weights. Trained weights stay float32. auto: "
        "bfloat16 on a GPU or TPU and float32 on a CPU, but a resumed run keeps its own.",
        free_on_resume=True,  # `StageStart` compares it.
    )
    micro_batch_tokens: int | None = setting(
        None,
        "Tokens that a device computes at once, or one row if that is longer. None: 1,024 on a "
        "CPU, and else 4,096, or up to 12,288 for a small model.",
        POSITIVE,
        most=TOKENS,
        free_on_resume=True,
    )
    remat: bool = setting(
        False, "Recompute each layer in the backward pass, to save memory.", free_on_resume=True
    )

    @classmethod
    def _explain_names(cls, names: Iterable[str]) -> None:
        for name in (names := list(names)):
            ours = next((x for x, theirs in _TRL_NAMES.items() if name in theirs), None)
            if name not in cls.__dataclass_fields__ and ours in cls.__dataclass_fields__:
                raise TypeError(
                    f"{cls.__name__} has no field {name!r}, which is TRL's. Did you mean {ours!r}? "
                    "docs/migrating.md says how the values correspond."
                )
        if misplaced := next((x for x in names if x in (*chats.USUAL_ARGUMENTS, "tools")), None):
            raise TypeError(
                f"{misplaced} is no field, but an argument of the chat template. Give it as "
                f"chat_template_kwargs={{{misplaced!r}: ...}}."
            )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise ValueError("model is empty; give a hub name or a folder.")
        if self.revision == "":
            raise ValueError("revision is empty; give a branch, a tag or a commit, or None.")
        chats.check_arguments(self.chat_template_kwargs)
        try:
            json.dumps(self.chat_template_kwargs)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(
                f"chat_template_kwargs is stored with the run, and so must be JSON data: {error}. "
                "Give a date as text, and a tool as transformers.utils.get_json_schema(function)."
            ) from None
