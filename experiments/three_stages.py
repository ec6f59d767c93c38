"""Fine-tuning, a reward model, then PPO and DPO: SmolLM2 learns to be a kind help desk.

python experiments/three_stages.py [test|validation [SHARE OF THE BUDGET]]

The rule in help_desk.py ranks the fine-tuned model's replies, and scores the results. No stage
calls it.
"""

import sys

from help_desk import ranked_pairs, summary

import jaxppo
from jaxppo import lm, presets
from jaxppo.lm import support_replies

split, share = (sys.argv[1:2] or ["test"])[0], float((sys.argv[2:3] or [1])[0])
train, held_out = support_replies.prompts("train"), support_replies.prompts(split)
train, held_out = train[: int(512 * share)], held_out[: int(192 * share)]
folder = f"runs/three-stages-{split}"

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
    print(f"{name}: {summary(result.agent, held_out)}")
