"""A short fine-tuning shows SmolLM2 how to call a tool, and GRPO teaches it when to.

python experiments/calculator.py [SEED [SHARE OF THE BUDGET]]
"""

import sys

import jaxppo
from jaxppo import presets
from jaxppo.lm import arithmetic

seed, share = int((sys.argv[1:2] or [0])[0]), float((sys.argv[2:3] or [1])[0])
rows, folder = arithmetic.products("test", int(128 * share)), f"runs/calculator-{seed}"
config = presets.calculator.replace(
    model=f"{folder}/sft",
    iterations=max(int(presets.calculator.iterations * share), 1),
    eval_prompts=None,
    seed=seed,
    run_dir=f"{folder}/grpo",
)
jaxppo.train(presets.calculator_sft.replace(passes=share, seed=seed, run_dir=config.model))
agent = jaxppo.train(config).agent

for stage, model in {"fine-tuned": agent.reference, "after GRPO": agent}.items():
    print(f"{stage}:", model.evaluate(rows, config.reward, tools=config.tools))
