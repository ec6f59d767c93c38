"""The language workloads on TRL's trainers."""

import time

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback, trainer_pt_utils

from benchmarks.accelerator import findings, models, sizes, torch_tools
from benchmarks.accelerator.needs import installed


def grpo(workload):
    """`GRPOTrainer` generates with transformers."""
    work, device = sizes.of(workload), torch_tools.open_device()
    rows = min(work.rows, work.peer_batch_tokens // (work.prompt_tokens + work.new_tokens))
    settings = trl.GRPOConfig(
        **_common_settings(work, device),
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=work.rows // rows,
        num_generations=work.group_size,
        max_completion_length=work.new_tokens,
        generation_kwargs={"min_new_tokens": work.new_tokens},
        beta=work.kl_coef,
    )
    data = Dataset.from_dict({"prompt": models.prompts_of(work)})
    reward = {"reward_funcs": models.early_letters}
    _time(trl.GRPOTrainer, settings, data, work, "without vLLM", **reward)


def sft(workload):
    """Micro-batches hold rows of similar lengths.

    Without flash-attn, `padding_free` would score every pair of tokens in the joined rows.
    """
    work, device = sizes.of(workload), torch_tools.open_device()
    liger = device.type == "cuda" and bool(installed("liger-kernel"))
    can_rebalance = hasattr(trainer_pt_utils, "BatchRebalanceSampler")
    strategy = "batch_rebalance" if can_rebalance else "group_by_length"
    settings = trl.SFTConfig(
        **_common_settings(work, device),
        per_device_train_batch_size=work.rows // work.peer_micro_batches,
        gradient_accumulation_steps=work.peer_micro_batches,
        train_sampling_strategy=strategy,
        max_length=work.longest,
        pad_to_multiple_of=16,
        use_liger_kernel=liger,
    )
    data = Dataset.from_list(models.examples(work))
    _time(trl.SFTTrainer, settings, data, work, "Liger, " * liger + strategy)


def _common_settings(work, device):
    return {
        "output_dir": "run",
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": True,
        "use_cpu": device.type == "cpu",
        "gradient_checkpointing": False,
        "max_steps": work.iterations,
        "learning_rate": work.learning_rate,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _time(trainer, settings, data, work, note, **more):
    folder, ends = str(models.shared(work.shape)), []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            if not settings.use_cpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter() - start)

    start = time.perf_counter()
    trainer(model=folder, args=settings, train_dataset=data, callbacks=[Clock()], **more).train()
    findings.timing(ends, ends[-1], [work.steps] * len(ends), note=note)
