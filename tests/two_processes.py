"""What each of two processes runs: `python two_processes.py SCENE PORT INDEX`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import gymnasium
import jax
import numpy as np
from probes import tiny
from rlhf_runs import tiny_rlhf, vowels
from stage_runs import PAIRS, tiny_stage
from stored_runs import Echo

import jaxppo

ENV_SEEDS, SCORED = [], []
SECONDS_TO_SHUT_DOWN = 6


class Seeded(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def reset(self, *, seed=None, options=None):
        ENV_SEEDS.extend([] if seed is None else [seed])
        return super().reset(seed=seed, options=options)

    def step(self, action):
        observation, *rest, _ = super().step(action)
        return observation, *rest, {"place": observation[0], f"only_in_{os.getpid()}": 1}


def place_term(evaluation, batch):
    return evaluation.log_prob * batch.info["place"]


def watched(prompts, completions):
    SCORED.append(prompts)
    return vowels(prompts, completions)


def configs(**fields):
    fields = {"devices": None} | fields
    terms = {"place": jaxppo.losses.Term(place_term, 1.0)}
    return {
        "pairs": tiny_stage(
            "dpo", "model", eval_data=PAIRS, run_dir="pairs", model_shards=2, **fields
        ),
        "compiled": tiny(run_dir="compiled", eval_every=2, **fields),
        "host": tiny(
            env=Seeded,
            run_dir="host",
            model_shards=2,
            loss_terms=terms,
            async_rollouts=True,
            **fields,
        ),
        "turns": tiny_rlhf("model", env=Echo, max_new_tokens=32, run_dir="turns", **fields),
        "language": tiny_rlhf(
            "model", reward=watched, run_dir="language", model_shards=4, **fields
        ),
    }


def all_kinds(index, place):
    report = {}
    # Its weights are split over both processes, and it resumes below.
    jaxppo.train(configs(callbacks=[lambda _: True], **place)["language"])
    for name, config in configs(quiet=False, **place).items():
        result = jaxppo.train(config)
        report[name] = {
            "loss": result.history["loss/total"].tolist(),
            "weights": [np.asarray(x).sum().item() for x in jax.tree.leaves(result.agent.params)],
        }
        if index == 0:
            loaded = jaxppo.load(name)  # Alone, and with more runs to come.
    report |= {"seeds": ENV_SEEDS, "scored": SCORED, "text": result.agent.generate("a", 3, 0.0)}
    Path(f"report{index}.json").write_text(json.dumps(report))
    if index == 0:
        while not Path("report1.json").exists():
            time.sleep(0.1)
        time.sleep(SECONDS_TO_SHUT_DOWN + 2)
        loaded.save_pretrained("export")


def one_dies(index, place):
    def die(progress):
        if index == 1 and progress.iteration == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    jaxppo.train(configs(checkpoint_every=2, callbacks=[die], **place)["compiled"])


def initialize_with_a_short_shutdown(initialize=jax.distributed.initialize, **options):
    initialize(**options | {"shutdown_timeout_seconds": SECONDS_TO_SHUT_DOWN})


if __name__ == "__main__":
    jax.distributed.initialize = initialize_with_a_short_shutdown
    scene, port, index = sys.argv[1], sys.argv[2], int(sys.argv[3])
    jax.config.update("jax_num_cpu_devices", 2)
    place = {"coordinator": f"127.0.0.1:{port}", "num_processes": 2, "process_id": index}
    globals()[scene](index, place)
