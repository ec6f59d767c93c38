"""Presets for language models. Their prompts are model-written."""

from jaxppo.lm import LoRA, RewardModel, RLHFConfig, example_tasks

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
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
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
