"""GRPO teaches SmolLM2 to subtract negative numbers.

python experiments/arithmetic.py [SEED|formats [SHARE OF THE BUDGET]]

With `formats`, it scores the untrained model under several prompts instead.
"""

import sys

import jax

import jaxppo
from jaxppo.lm import arithmetic

what, share = (sys.argv[1:2] or ["0"])[0], float((sys.argv[2:3] or [1])[0])
rows = arithmetic.differences("test", int(256 * share))
config = jaxppo.presets.arithmetic
config = config.replace(iterations=max(int(config.iterations * share), 1))


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def formats(prompt):
    """Each way to ask, with the tokens that the answer gets and the texts that end it."""
    *solved, line = prompt.splitlines()
    question = f"What is {line.removesuffix(' =')}?"
    shown = [x for y in solved for x in "What is {}?\n{}".format(*y.split(" = ")).splitlines()]
    return {
        "after four solved lines": (prompt, 5, ["\n"]),
        "the line alone": (line, 5, ["\n"]),
        "a question and the answer's start": (f"Question: {question}\nAnswer: {line}", 5, ["\n"]),
        "a chat of four solved questions": (chat(*shown, question), 8, []),
        "a chat that asks for the number": (chat(f"{question} Give only the number."), 24, []),
        "a chat that asks for steps": (chat(f"{question} Work step by step."), 160, []),
    }


if what == "formats":
    with config.build() as task:
        untrained = task.agent(task.init(jax.random.key(0)))
    for name, (_, tokens, stops) in formats(rows[0]["prompt"]).items():
        prompts = [formats(row["prompt"])[name][0] for row in rows]
        for temperature in (1.0, 0.0):
            texts = untrained.generate(prompts, tokens, temperature, seed=0, stop_strings=stops)
            right = arithmetic.exact_answer(texts, [row["answer"] for row in rows])
            print(f"{name}, at temperature {temperature}: {sum(right) / len(right):.3f}")
else:
    agent = jaxppo.train(config.replace(seed=int(what))).agent
    sampled = agent.evaluate(rows, config.reward, samples=4)
    print(f"pass@1 {sampled.pass_at(1)}, pass@4 {sampled.pass_at(4)}")
    print(f"greedy {agent.evaluate(rows, config.reward, temperature=0.0).pass_at(1)}")
