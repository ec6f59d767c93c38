"""The GRPO workload on TRL's `GRPOTrainer`, which generates with transformers."""

import time

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.accelerator import findings, models, sizes, torch_tools


def main(workload):
    work, device = sizes.of(workload), torch_tools.open_device()
    folder, ends, start = models.write("model", work.shape), [], time.perf_counter()

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            if device.type == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    settings = GRPOConfig(
        output_dir="run",
        model_init_kwargs={"dtype": "float32"},
        bf16=True,
        use_cpu=device.type == "cpu",
        gradient_checkpointing=False,
        max_steps=work.iterations,
        per_device_train_batch_size=work.rows // work.micro_batches,
        gradient_accumulation_steps=work.micro_batches,
        num_generations=work.group_size,
        max_completion_length=work.new_tokens,
        generation_kwargs={"min_new_tokens": work.new_tokens},
        learning_rate=work.learning_rate,
        lr_scheduler_type="constant",
        beta=work.kl_coef,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = models.prompts(work.prompts * work.iterations, work.prompt_tokens)
    GRPOTrainer(
        model=str(folder),
        reward_funcs=models.early_letters,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        callbacks=[Clock()],
    ).train()
    findings.timing(ends, ends[-1] - start, work.steps, note="without vLLM")
