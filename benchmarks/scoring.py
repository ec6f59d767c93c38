"""Trains a config once, and scores its last policy. No checkpoint is picked."""

import sys
import tempfile
import time

import gymnasium
import numpy as np

import jaxppo
from benchmarks import results
from benchmarks.workloads import Untuned


def scoring_env(name):
    """A built-in env's agent is scored in the Gymnasium env that it was modelled on."""
    return f"gymnasium:{name}" if name in gymnasium.registry else name


def outcome(config, episodes=Untuned.episodes):
    """`training` is the mean over the episodes of the last twentieth, with sampled actions."""
    config = config.replace(quiet=True, workers=0)  # Workers change no result.
    return results.remembered("scores", (config, episodes), lambda: _measure(config, episodes))


def _measure(config, episodes):
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        result = jaxppo.train(config.replace(run_dir=folder))
    last = slice(-max(result.iterations // 20, 1), None)
    counts = result.history["episode/count"]
    if not counts[last].any():
        last = slice(np.flatnonzero(counts)[-1], None)
    training = np.nansum((result.history["episode/return"] * counts)[last]) / counts[last].sum()
    seed = Untuned.scoring_seed + config.seed
    greedy = jaxppo.evaluate(result.agent, scoring_env(config.env), episodes, seed=seed).mean_return
    seconds = time.process_time() - began
    print(
        f"{config.env}, seed {config.seed}: greedy {greedy:.4g}, in training {training:.4g}, "
        f"{seconds:.0f} CPU seconds",
        file=sys.stderr,
    )
    return {"greedy": greedy, "training": training, "steps": result.steps, "seconds": seconds}
