"""Fine-tuning, a reward model, then PPO and DPO: SmolLM2 learns to be a kind help desk.

python experiments/three_stages.py [test|validation [SHARE OF THE BUDGET]]

A hidden rule ranks the fine-tuned model's replies, and judges the results. No stage calls it.
"""

import re
import sys

import jaxppo
from jaxppo import lm, presets
from jaxppo.lm import support_replies

part, share = (sys.argv[1:2] or ["test"])[0], float((sys.argv[2:3] or [1])[0])
train, held_out = support_replies.prompts("train"), support_replies.prompts(part)
train, held_out = train[: int(512 * share)], held_out[: int(192 * share)]
folder = f"runs/three-stages-{part}"


def is_readable(reply):
    sentences = re.findall(r"[A-Z][a-z ,]+\.", reply)
    return " ".join(sentences) == reply and 2 <= len(set(sentences)) == len(sentences) <= 4


def hidden_rule(reply, thing):
    """From -2 to 3: sympathy, naming the thing and offering more help count, and so does scorn."""
    good = [r"[Ss]orry", rf"\b{thing}\b", r"help|Let me know"]
    bad = [r"fault|careless|Not this again", r"not ask|bothering|yourself"]
    found = [sum(bool(re.search(x, reply)) for x in patterns) for patterns in (good, bad)]
    return found[0] - found[1] if is_readable(reply) else -2


def ranked_pairs(agent, rows):
    replies = iter(agent.generate([row for row in rows for _ in "ab"], max_new_tokens=40, seed=1))
    for row in rows:
        worse, better = sorted(
            (hidden_rule(x, row["thing"]), x) for x in (next(replies), next(replies))
        )
        if worse[0] < better[0]:
            yield {"prompt": row["prompt"], "chosen": better[1], "rejected": worse[1]}


def judged(agent):
    replies = agent.generate(held_out, max_new_tokens=40, seed=0)
    scores = [hidden_rule(x, row["thing"]) for x, row in zip(replies, held_out, strict=True)]
    readable = sum(map(is_readable, replies)) / len(replies)
    return f"{sum(scores) / len(scores):.2f} by the rule, {readable:.0%} readable: {replies[:3]}"


sft = jaxppo.train(presets.sft.replace(eval_data=None, passes=share, run_dir=f"{folder}/sft"))
pairs, held_out_pairs = (list(ranked_pairs(sft.agent, rows)) for rows in (train, held_out))
on_pairs = {"model": sft.run_dir, "data": pairs, "eval_data": held_out_pairs}
judge = jaxppo.train(presets.reward_model.replace(**on_pairs, run_dir=f"{folder}/reward"))
dpo = jaxppo.train(presets.dpo.replace(**on_pairs, run_dir=f"{folder}/dpo"))
ppo = jaxppo.train(
    lm.RLHFConfig(
        model=sft.run_dir,
        reward=lm.RewardModel(judge.run_dir),
        prompts=train,
        iterations=max(int(16 * share), 1),
        max_new_tokens=40,
        epochs=1,
        learning_rate=2e-5,
        gae_lambda=1.0,
        center_scores=True,
        scale_scores=True,
        unfinished_penalty=5.0,
        run_dir=f"{folder}/ppo",
    )
)

print(f"\nreward model: {judge.history['eval/accuracy'][-1]:.1%} of {len(held_out_pairs)} pairs")
for name, result in {"fine-tuned": sft, "DPO": dpo, "PPO": ppo}.items():
    print(f"{name}: {judged(result.agent)}")
