"""Presets for the supervised stages, on generated replies of a help desk."""

from jaxppo.lm import DPOConfig, RewardConfig, SFTConfig, support_replies

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PAIRS, _HELD_OUT_PAIRS = support_replies.pairs("train", 384), support_replies.pairs("test", 64)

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
