"""The grpo workloads on the newest TRL's `GRPOTrainer`."""

import time

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.peers.report import report
from benchmarks.workloads import distinct_words, from_argument

work, setting = from_argument()
torch.set_num_threads(setting["torch_threads"])
start, ends, tokens, shares = time.time(), [], [], []


class Clock(TrainerCallback):
    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(time.time())


class Counting(GRPOTrainer):
    """Counts a group's prompt once among the real tokens, and changes nothing."""

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        prompts, completions = batch["prompt_mask"], batch["completion_mask"]
        tokens.append(completions.sum().item())
        real = prompts.sum().item() / work.group_size + tokens[-1]
        shares.append(real / (prompts.numel() + completions.numel()))
        return batch


batching = setting.get("continuous_batching", False)
config = GRPOConfig(
    output_dir="run",
    model_init_kwargs={"dtype": "float32"},
    use_cpu=not torch.cuda.is_available(),
    bf16=False,
    gradient_checkpointing=False,
    use_transformers_continuous_batching=batching,
    # Left to itself, the engine takes most of the free memory for its cache.
    transformers_continuous_batching_config={"num_blocks": 64, "max_batch_tokens": 512}
    if batching
    else None,
    max_steps=work.iterations,
    per_device_train_batch_size=work.batch_size // work.micro_batches,
    gradient_accumulation_steps=work.micro_batches,
    num_generations=work.group_size,
    max_completion_length=work.new_tokens,
    learning_rate=work.learning_rate,
    lr_scheduler_type="constant",
    beta=work.kl_coef,
    seed=work.seed,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
Counting(
    model=work.model,
    reward_funcs=distinct_words,
    args=config,
    train_dataset=Dataset.from_dict({"prompt": work.chats()}),
    callbacks=[Clock()],
).train()
report(start, ends, ["trl", "transformers", "torch"], tokens=tokens, real_shares=shares)
