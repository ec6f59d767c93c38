"""Trains language models, with bfloat16 products and prompts of several lengths."""

import dataclasses
import os
from pathlib import Path

import jax
from transformers.utils import get_json_schema

import jaxppo
from benchmarks.accelerator import expect, findings, models, sizes
from jaxppo import lm

_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}>{{ m.content or '' }}"
    "{% for x in m.tool_calls or [] %}<c>{{ x.function | tojson }}</c>{% endfor %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}a>{% endif %}"
)


def grpo_config(work, **changes):
    return lm.RLHFConfig(
        model=models.shared(work.shape),
        prompts=models.prompts_of(work),
        reward=models.early_letters,
        algorithm="grpo",
        iterations=work.iterations,
        batch_size=work.rows,
        group_size=work.group_size,
        max_prompt_tokens=work.prompt_tokens,
        max_new_tokens=work.new_tokens,
        ignore_eos=True,
        stop_tokens=tuple(work.stop_ids),
        lora=lm.LoRA(work.lora_rank, alpha=work.lora_alpha, added_tokens=False)
        if work.lora_rank
        else None,
        epochs=1,
        minibatches=1,
        learning_rate=work.learning_rate,
        kl_coef=work.kl_coef,
        target_kl=None,
        dtype="bfloat16",
        devices=1,
        run_dir="run",
        quiet=True,
    ).replace(**changes)


def checked_config(work=None, **changes):
    work = work or sizes.for_checks()
    # Some need padding, and all fall in one bucket of lengths, so that nothing compiles twice.
    prompts = models.prompts(16, work.prompt_tokens, shortest=work.prompt_tokens * 3 // 4 + 1)
    fields = {"prompts": prompts, "ignore_eos": False, "learning_rate": 1e-5, "micro_batches": 2}
    return grpo_config(work, **fields | changes)


def often_stopping(new_tokens):
    """A reply has four tokens on average. The vocabulary is small, so that few are stop tokens."""
    work = sizes.for_checks()
    shape = dataclasses.replace(work.shape, vocabulary=512)
    return dataclasses.replace(work, shape=shape, stop_tokens=128, new_tokens=new_tokens)


def judge():
    work = sizes.for_checks()
    folder = models.shared(work.shape, judge=True)
    return lm.RewardModel(folder, max_length=work.prompt_tokens, dtype="bfloat16")


def grpo():
    """Runs with and without deterministic ops, and with and without the compilation cache."""
    config = checked_config(checkpoint_every=1)
    result = jaxppo.train(config)
    expect.trained(result, dtype=config.dtype)
    if jax.config.jax_enable_compilation_cache:
        jax.clear_caches()  # So that the resumed run reads its programs from the disk.
    exactly = "--xla_gpu_deterministic_ops=true" in os.environ.get("XLA_FLAGS", "")
    expect.resumes([result], lambda: [jaxppo.train(config)], exactly)


def ppo_with_lora():
    config = checked_config(algorithm="ppo", group_size=1, lora=lm.LoRA(), reward=judge())
    result = jaxppo.train(config.replace(epochs=2, minibatches=2))
    expect.trained(result, dtype=config.dtype)
    steps = result.history["update/gradient_steps"].tolist()
    findings.check("each rollout gives 2 x 2 gradient steps", steps == [4, 4], str(steps))


def refills():
    """Rows begin as others end. With two gradient steps, the ratio is not 1 by construction."""
    work = often_stopping(new_tokens=32)
    config = checked_config(work, generation_batch_size=work.rows // 2, epochs=2)
    result = jaxppo.train(config)
    expect.trained(result, dtype=config.dtype)
    length = result.history["episode/length"].mean()
    findings.check("completions end at stop tokens", 2 < length < 8, f"{length:.1f} tokens; 4 due")


class ThreeQuestions:
    """Pays 1 for each reply, so its reward counts the turns that really happened."""

    def reset(self):
        self.replies = 0

    def step(self, reply):
        self.replies += 1
        return f" {self.replies} ", 1.0, self.replies == 3


def turns():
    config = checked_config(often_stopping(new_tokens=64), env=ThreeQuestions, epochs=2)
    result = jaxppo.train(config)
    expect.trained(result, dtype=config.dtype)
    taken, paid = (result.history[name].mean() for name in ("episode/turns", "episode/reward/env"))
    detail = f"{taken:.2f} turns, {paid:.2f} paid"
    findings.check("conversations take their three turns", 2.5 < taken == paid <= 3, detail)


def double(n: int) -> int:
    """Doubles.

    Args:
        n: A number.
    """
    return 2 * n


def tools():
    """Random weights never write a call, so a fine-tuning teaches one, and two last replies."""
    template, question = Path("template.jinja"), [{"role": "user", "content": "?"}]
    template.write_text(_TEMPLATE)
    call = {"type": "function", "function": {"name": "double", "arguments": {"n": 4}}}
    calling = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "8"}]
    chats = [[*question, *calling, {"role": "assistant", "content": x}] for x in "az"]
    work = dataclasses.replace(often_stopping(new_tokens=96), stop_tokens=0)
    teaching = lm.SFTConfig(
        model=models.shared(work.shape),
        data=[{"messages": x, "tools": [get_json_schema(double)]} for x in chats],
        chat_template=template,
        batch_size=2,
        passes=300,
        learning_rate=0.3 / work.shape.width,
        anneal_learning_rate=True,
        dtype="bfloat16",
        devices=1,
        quiet=True,
    )
    fields = {"model": jaxppo.train(teaching).run_dir, "prompts": [question], "tools": [double]}
    fields["max_prompt_tokens"] = None
    result = jaxppo.train(checked_config(work, **fields))
    expect.trained(result, dtype="bfloat16")
    calls, errors = (result.history[f"episode/{x}_calls"].mean() for x in ("tool", "failed"))
    detail = f"{calls:.1f} calls in {work.rows}, of which {errors:.1f} failed"
    findings.check("most conversations call the tool", calls - errors > work.rows / 2, detail)


def fine_tuning_and_dpo():
    """Each trains on one batch again and again, so its loss must fall."""
    work = sizes.for_checks()
    texts = models.prompts(12, work.prompt_tokens // 2)
    triples = list(zip(texts[::3], texts[1::3], texts[2::3], strict=True))
    fields = {"batch_size": 4, "passes": 6, "learning_rate": 1e-4, "dtype": "bfloat16"}
    fields |= {"model": models.shared(work.shape), "devices": 1, "quiet": True}
    pairs = [{"prompt": x, "chosen": good, "rejected": bad} for x, good, bad in triples]
    answers = [{"prompt": x, "completion": good} for x, good, _ in triples]
    for config in (lm.SFTConfig(data=answers, **fields), lm.DPOConfig(data=pairs, **fields)):
        first, *_, last = jaxppo.train(config).history["loss/total"]
        what = f"the loss of {type(config).__name__} falls"
        findings.check(what, last < first, f"{first:.3g} to {last:.3g}")


def sharded():
    """PPO on all weights. A CPU stands in for two devices."""
    shards = max(count for count in (1, 2, 4, 8) if count <= jax.device_count())
    if shards == 1:
        return findings.not_run("sharded weights", "it needs two cards")
    config = checked_config(algorithm="ppo", group_size=1, reward=judge(), remat=True)
    config = config.replace(devices=shards, model_shards=shards)
    return expect.trained(jaxppo.train(config), dtype=config.dtype)
