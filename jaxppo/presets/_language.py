"""Presets for language models. Their data is model-written, or generated."""

from jaxppo.lm import (
    DPOConfig,
    LoRA,
    RewardConfig,
    RewardModel,
    RLHFConfig,
    SFTConfig,
    example_tasks,
    support_replies,
)
from jaxppo.lm import arithmetic as problems

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CALCULATOR_SFT_RUN = "./runs/calculator-sft"
_PAIRS, _HELD_OUT_PAIRS = support_replies.pairs("train", 384), support_replies.pairs("test", 64)

sentiment = RLHFConfig(
    model="distilbert/distilgpt2",
    prompts=example_tasks.FILM_REVIEWS,
    eval_prompts=example_tasks.FILM_REVIEWS_HELD_OUT,
    eval_samples=8,
    reward=RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE"),
    iterations=65,
    max_new_tokens=16,
    epochs=1,
    learning_rate=7e-5,
    critic_learning_rate=1e-4,
    gae_lambda=1.0,
    kl_coef=0.015,
    center_scores=True,
)

smollm2 = RLHFConfig(
    model=_MODEL,
    prompts=example_tasks.CHAT_REQUESTS,
    eval_prompts=example_tasks.CHAT_REQUESTS_HELD_OUT,
    eval_samples=2,
    reward=example_tasks.one_short_sentence,
    lora=LoRA(),
    iterations=14,
    batch_size=16,
    micro_batches=2,
    temperature=0.7,
    learning_rate=5e-4,
    critic_learning_rate=2e-5,
    gae_lambda=1.0,
    kl_coef=0.003,
    center_scores=True,
)

arithmetic = RLHFConfig(
    model=_MODEL,
    prompts=problems.graded_differences(3000),
    eval_prompts=problems.differences("test", 64),
    eval_samples=4,
    reward=problems.exact_answer,
    algorithm="grpo",
    iterations=16,
    batch_size=128,
    group_size=8,
    max_new_tokens=5,
    stop_strings=("\n",),
    epochs=1,
    minibatches=1,
    learning_rate=2e-5,
    kl_coef=0.0,
)

calculator_sft = SFTConfig(
    model=_MODEL,
    data=problems.worked_products(96),
    chat_template=problems.TOOL_TEMPLATE,
    batch_size=8,
    learning_rate=2e-4,
    anneal_learning_rate=True,
    run_dir=_CALCULATOR_SFT_RUN,
)

calculator = RLHFConfig(
    model=_CALCULATOR_SFT_RUN,
    prompts=problems.products("train", 2000),
    eval_prompts=problems.products("test", 64),
    tools=(problems.calculator,),
    max_turns=3,
    reward=problems.exact_answer,
    algorithm="grpo",
    iterations=5,
    batch_size=32,
    group_size=8,
    max_new_tokens=80,
    epochs=1,
    minibatches=1,
    learning_rate=1e-5,
    kl_coef=0.0,
)

sft = SFTConfig(
    model=_MODEL,
    data=support_replies.chats("train", 384),
    eval_data=support_replies.chats("test", 64),
    learning_rate=2e-4,
    anneal_learning_rate=True,
)

reward_model = RewardConfig(
    model=_MODEL,
    data=_PAIRS,
    eval_data=_HELD_OUT_PAIRS,
    batch_size=8,
    learning_rate=1e-4,
    anneal_learning_rate=True,
)

dpo = DPOConfig(model=_MODEL, data=_PAIRS[:192], eval_data=_HELD_OUT_PAIRS, learning_rate=1e-5)
