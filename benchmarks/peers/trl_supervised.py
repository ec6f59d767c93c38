"""The sft and dpo workloads on the newest TRL, in the batches that jaxppo draws."""

import time

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from benchmarks.peers.report import report
from benchmarks.workloads import from_argument

work, setting = from_argument()
start, ends, losses = time.time(), [], []


class Clock(TrainerCallback):
    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(time.time())

    def on_log(self, *_, logs, **__):
        losses.extend([float(logs["loss"])] if "loss" in logs else [])


options = {
    "output_dir": "run",
    "model_init_kwargs": {"dtype": "float32"},
    "use_cpu": not torch.cuda.is_available(),
    "bf16": False,
    "gradient_checkpointing": False,
    "max_steps": work.iterations,
    "per_device_train_batch_size": setting["rows"],
    "gradient_accumulation_steps": work.batch_size // setting["rows"],
    "train_sampling_strategy": "sequential",
    "learning_rate": work.learning_rate,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
if work.stage == "sft":
    flat = {"padding_free": True, "max_length": None} if setting.get("padding_free") else {}
    trainer, config = trl.SFTTrainer, trl.SFTConfig(assistant_only_loss=True, **flat, **options)
else:
    trainer, config = trl.DPOTrainer, trl.DPOConfig(**options)
rows = work.rows()
data = Dataset.from_list([rows[index] for index in setting["order"]])
trainer(model=work.model, args=config, train_dataset=data, callbacks=[Clock()]).train()
report(start, ends, ["trl", "transformers", "torch"], losses=losses)
