"""Trains the dialogue presets, and scores them on the test goals.

python -m benchmarks.dialogue_train MULTIWOZ_FOLDER [CASE ...] [--seeds N ...] [--runs DIR]
"""

import argparse
import tempfile
import time

import jax
import numpy as np

import jaxppo
from jaxppo import dialogue, presets

LONG_ITERATIONS, SCORE_EVERY = 5000, 250
DRAWS_OF_NOISE = 10
CASES = {
    "imitation": (presets.dialogue, 0.0),
    "scratch": (presets.dialogue_scratch, 0.0),
    "noisy": (presets.dialogue, 0.15),
    "careful": (presets.dialogue_noisy, 0.15),
    "long": (presets.dialogue, 0.0),
}


def train_and_compare(config):
    start = time.perf_counter()
    result = jaxppo.train(config)
    seconds = time.perf_counter() - start
    rules = {"rule": dialogue.RulePolicy(), "asks again": dialogue.RulePolicy(asks_again=True)}
    policies = rules | {"ppo": result.agent}
    if config.imitation:
        policies["imitation"] = jaxppo.load(result.run_dir, "imitation")
    reports = dialogue.compare(policies)
    successes = ", ".join(f"{name} {report.success_rate:.3f}" for name, report in reports.items())
    gain = "{:+.3f} [{:+.3f}, {:+.3f}]".format(*reports.gain("ppo", "asks again"))
    return (
        f"success: {successes}; ppo's gain over asking again {gain}, precision "
        f"{reports['ppo'].inform_precision:.3f}, turns {reports['ppo'].turns:.2f} (rule "
        f"{reports['rule'].turns:.2f}); {seconds:.0f} s"
    ) + (over_many_draws(result.agent, config.env) if config.env.error_rate else "")


def over_many_draws(agent, simulator):
    """One draw of the noise cannot show a gain of 0.01. The interval is over the goals."""

    def successes(policy):
        reports = (dialogue.analyze(policy, simulator, seed=x) for x in range(DRAWS_OF_NOISE))
        return np.mean([[x.success for x in report.dialogues] for report in reports], axis=0)

    ours, rule = successes(agent), successes(dialogue.RulePolicy(asks_again=True))
    margin = 1.96 * np.std(ours - rule, ddof=1) / np.sqrt(len(rule))
    return (
        f"; over {DRAWS_OF_NOISE} draws of the noise: ppo {ours.mean():.3f}, asks again "
        f"{rule.mean():.3f}, gain {(ours - rule).mean():+.3f} +- {margin:.3f}"
    )


def train_for_long(config):
    successes = []

    def score(progress):
        if progress.iteration % SCORE_EVERY == 0:
            successes.append(dialogue.analyze(progress.agent).success_rate)

    steps = LONG_ITERATIONS * config.num_envs * config.rollout_steps
    result = jaxppo.train(config.replace(total_steps=steps, callbacks=[score]))
    arrays = [*jax.tree.leaves(result.agent.params), result.history["loss/total"]]
    return (
        f"{result.iterations} iterations; finite: {all(np.isfinite(x).all() for x in arrays)}; "
        f"skipped updates: {result.history['update/skipped'].sum():g}; success every "
        f"{SCORE_EVERY}: lowest {min(successes):.3f}, last {successes[-1]:.3f}"
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("database")
parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
parser.add_argument("--seeds", type=int, nargs="+", help="default: 0 1 2, and 0 for long")
parser.add_argument("--runs", help="keep the runs in this folder")
flags = parser.parse_args()
if not set(flags.cases) <= set(CASES):
    parser.error(f"give cases from {list(CASES)}")

with tempfile.TemporaryDirectory() as temporary:
    for case in flags.cases or CASES:
        preset, error_rate = CASES[case]
        simulator = dialogue.Simulator(database=flags.database, error_rate=error_rate)
        for seed in flags.seeds or range(1 if case == "long" else 3):
            run_dir = f"{flags.runs or temporary}/{case}-{seed}"
            config = preset.replace(env=simulator, seed=seed, run_dir=run_dir, quiet=True)
            outcome = (train_for_long if case == "long" else train_and_compare)(config)
            print(f"{case}, seed {seed}: {outcome}", flush=True)
