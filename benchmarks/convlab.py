"""Trains in ConvLab-2's simulator, and has ConvLab's own analyzer score the agent.

python -m benchmarks.convlab [CASE ...] [--seeds N ...] [--runs DIR]. docs/convlab.md says what to
install.
"""

import argparse
import contextlib
import io
import logging
import random
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxppo
from jaxppo import convlab

GOALS, GOALS_SEED, LONG_ITERATIONS = 1000, 20_200_202, 2000
PRESET = jaxppo.presets.convlab
CASES = {
    "rule": None,
    "imitation": PRESET.replace(total_steps=0),
    "preset": PRESET,
    "scratch": PRESET.replace(imitation=None, critic_warmup=0),
    "long": PRESET.replace(total_steps=LONG_ITERATIONS * PRESET.num_envs * PRESET.rollout_steps),
}


def analyzed(agent):
    """No agent: ConvLab's rule policy."""
    convlab.MultiWOZ()  # Lets ConvLab run on today's Python.
    from convlab2.dialog_agent import PipelineAgent
    from convlab2.dst.rule.multiwoz import RuleDST
    from convlab2.policy.rule.multiwoz import RulePolicy
    from convlab2.util.analysis_tool.analyzer import Analyzer

    logging.basicConfig(level=logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        policy = convlab.as_policy(agent) if agent else RulePolicy()
        system = PipelineAgent(None, RuleDST(), policy, None, name="sys")
        user = PipelineAgent(None, None, RulePolicy(character="usr"), None, name="user")
        random.seed(GOALS_SEED)
        scores = Analyzer(user).comprehensive_analyze(system, "jaxppo", GOALS)
    names = "completion", "success", "precision", "recall", "F1", "book rate", "utterances"
    return ", ".join(f"{name} {x:.3f}" for name, x in zip(names, scores, strict=True))


def train_and_score(config):
    start = time.perf_counter()
    result = jaxppo.train(config)
    seconds, history = time.perf_counter() - start, result.history
    arrays = [*jax.tree.leaves(result.agent.params), history.get("loss/total", 0)]
    return (
        f"{analyzed(result.agent)}; {result.iterations} iterations in {seconds:.0f} s; finite: "
        f"{all(np.isfinite(x).all() for x in arrays)}; skipped updates: "
        f"{history['update/skipped'].sum():g}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, help="keep the runs in this folder")
    flags = parser.parse_args()
    if not set(flags.cases) <= set(CASES):
        parser.error(f"give cases from {list(CASES)}")
    with tempfile.TemporaryDirectory() as temporary:
        for case in flags.cases or CASES:
            if case == "rule":
                print(f"rule: {analyzed(None)}", flush=True)
                continue
            for seed in flags.seeds[: 1 if case == "long" else None]:
                run_dir = Path(flags.runs or temporary) / f"{case}-{seed}"
                config = CASES[case].replace(seed=seed, run_dir=run_dir, quiet=True)
                print(f"{case}, seed {seed}: {train_and_score(config)}", flush=True)
