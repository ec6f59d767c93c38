"""Plots success against training for rules, imitation, PPO and both, with a noisy user.

python experiments/dialogue.py [STEPS [MULTIWOZ_FOLDER]]. It needs the plots extra.
"""

import sys

import matplotlib.pyplot as plt

import jaxppo
from jaxppo import dialogue, presets

steps = int(sys.argv[1]) if len(sys.argv) > 1 else presets.dialogue.total_steps
simulator = dialogue.Simulator(database=sys.argv[2] if len(sys.argv) > 2 else None, error_rate=0.15)
figure, axes = plt.subplots(layout="constrained")

for label, preset in {"PPO": presets.dialogue_scratch, "both": presets.dialogue}.items():
    curve = {}

    def score(progress, curve=curve):
        if progress.iteration % 25 == 1:
            curve[progress.steps] = dialogue.analyze(progress.agent).success_rate

    result = jaxppo.train(preset.replace(env=simulator, total_steps=steps, callbacks=[score]))
    curve[result.steps] = dialogue.analyze(result.agent).success_rate
    axes.plot(list(curve), list(curve.values()), label=label)
    print(f"{label}: {curve[result.steps]:.3f}")

fixed = {"rule": dialogue.RulePolicy(), "rule that asks again": dialogue.RulePolicy(True)}
fixed["imitation"] = jaxppo.load(result.run_dir, "imitation")
for (label, report), style in zip(dialogue.compare(fixed).items(), ["--", "-.", ":"], strict=True):
    axes.axhline(report.success_rate, color="black", linestyle=style, label=label)
    print(f"{label}: {report.success_rate:.3f}")

axes.set(xlabel="turns of PPO", ylabel="success on the test goals", ylim=(0, 1))
axes.legend(title="error rate 0.15")
figure.savefig("dialogue.png")
print("saved dialogue.png")
