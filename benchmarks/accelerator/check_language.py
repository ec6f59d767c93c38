"""Trains language models, with bfloat16 products and prompts of several lengths."""

import jax

import jaxppo
from benchmarks.accelerator import expect, findings, models, sizes
from jaxppo import lm


def grpo_config(work, **changes):
    """Also writes the model."""
    return lm.RLHFConfig(
        model=models.write("model", work.shape),
        prompts=models.prompts(work.prompts * work.iterations, work.prompt_tokens),
        reward=models.early_letters,
        algorithm="grpo",
        iterations=work.iterations,
        batch_size=work.rows,
        group_size=work.group_size,
        max_prompt_tokens=work.prompt_tokens,
        max_new_tokens=work.new_tokens,
        ignore_eos=True,
        epochs=1,
        minibatches=1,
        micro_batches=work.micro_batches,
        learning_rate=work.learning_rate,
        kl_coef=work.kl_coef,
        target_kl=None,
        dtype="bfloat16",
        devices=1,
        run_dir="run",
        quiet=True,
    ).replace(**changes)


def checked_config(**changes):
    work = sizes.for_checks()
    # Some need padding, and all fall in one bucket of lengths, so that nothing compiles twice.
    prompts = models.prompts(16, work.prompt_tokens, shortest=work.prompt_tokens * 3 // 4 + 1)
    return grpo_config(work, prompts=prompts, ignore_eos=False, learning_rate=1e-5, **changes)


def judge():
    work = sizes.for_checks()
    folder = models.write("judge", work.shape, judge=True)
    return lm.RewardModel(folder, max_length=work.prompt_tokens, dtype="bfloat16")


def grpo():
    config = checked_config(checkpoint_every=1)
    result = jaxppo.train(config)
    expect.trained(result, dtype=config.dtype)
    expect.resumes([result], lambda: [jaxppo.train(config)])


def ppo_with_lora():
    config = checked_config(algorithm="ppo", group_size=1, lora=lm.LoRA(), reward=judge())
    expect.trained(jaxppo.train(config), dtype=config.dtype)


def fine_tuning_and_dpo():
    """Each trains on one batch again and again, so its loss must fall."""
    work = sizes.for_checks()
    texts = models.prompts(12, work.prompt_tokens // 2)
    triples = list(zip(texts[::3], texts[1::3], texts[2::3], strict=True))
    fields = {"batch_size": 4, "passes": 6, "learning_rate": 1e-4, "dtype": "bfloat16"}
    fields |= {"model": models.write("model", work.shape), "devices": 1, "quiet": True}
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
