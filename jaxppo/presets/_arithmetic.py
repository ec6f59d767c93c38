"""Presets that teach SmolLM2 arithmetic, on generated problems that a checker marks."""

from jaxppo.lm import RLHFConfig, SFTConfig
from jaxppo.lm import arithmetic as problems

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHOWN_THE_FORM = "./runs/calculator-sft"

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
    run_dir=_SHOWN_THE_FORM,
)

calculator = RLHFConfig(
    model=_SHOWN_THE_FORM,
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
