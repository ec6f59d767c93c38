"""jaxppo against rsl_rl in mjlab's CartPole on a CPU, with mjlab's own settings for rsl_rl.

python -m benchmarks.simulator [--iterations N] [--seeds SEED ...]
"""

import dataclasses
import importlib.util
import tempfile

import numpy as np

from benchmarks import results, sides
from benchmarks.tables import number, score, table
from benchmarks.workloads import Control

WORK = Control("Mjlab-Cartpole-Balance", envs=128, iterations=250)
LIBRARIES = "rsl_rl", "jaxppo"


def figures(report):
    """The seconds outside the simulator: in all, and for an iteration once all is compiled."""
    outside = np.diff(report["ends"]) - report["simulated"][1:]
    return {
        "return": report["return"],
        "training_return": report["training_return"],
        "simulator_seconds": sum(report["simulated"]),
        "outside_seconds": report["seconds"] - sum(report["simulated"]),
        "seconds_each": float(outside[max(len(outside) // 4, 1) :].mean()),
    }


def measure(flags):
    side, runs, versions = sides.MJLAB, {name: [] for name in LIBRARIES}, {}
    if importlib.util.find_spec("mjlab"):
        side = dataclasses.replace(side, venv=None)
    with tempfile.TemporaryDirectory() as cache:  # As for a user, only the first run compiles all.
        for seed in flags.seeds:
            work = dataclasses.replace(WORK, iterations=flags.iterations, seed=seed)
            for name in LIBRARIES:
                report = sides.run(
                    side, work, library=name, torch_threads=flags.torch_threads, cache=cache
                )
                runs[name].append(figures(report))
                versions |= report["versions"]
                print(name, seed, runs[name][-1], flush=True)
    work = {"iterations": flags.iterations, "seeds": flags.seeds, "threads": flags.torch_threads}
    return {"machine": sides.machine(), "versions": versions, "runs": runs} | work


def tables(record):
    def column(library, name):
        return np.array([run[name] for run in record["runs"][library]])

    def cells(name, show, scale=1):
        theirs, ours = (scale * column(library, name) for library in LIBRARIES)
        each = [f"{show(x.mean())} ({', '.join(map(show, x))})" for x in (theirs, ours)]
        return *each, f"{ours.mean() / theirs.mean():.3f}"

    rows = [
        ["Return of the last greedy policy", *cells("return", score)],
        ["Reward for 1,000 steps, over all of training", *cells("training_return", score)],
        ["Outside the simulator, ms for a steady iteration", *cells("seconds_each", number, 1000)],
        ["Outside the simulator, s for the whole run", *cells("outside_seconds", number)],
        ["In the simulator, s", *cells("simulator_seconds", number)],
    ]
    yield table(["Mean (each seed)", *LIBRARIES, "jaxppo / rsl_rl"], rows)
    versions = ", ".join(f"{name} {x}" for name, x in record["versions"].items())
    yield (
        f"{record['iterations']} iterations in {WORK.envs} envs. jaxppo's first seed starts with "
        f"an empty compilation cache. On {results.hardware(record['machine'])}, with {versions}."
    )


if __name__ == "__main__":
    parser = results.parser(__doc__)
    parser.add_argument("--iterations", type=int, default=WORK.iterations, help="mjlab's is 500")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--torch-threads", type=int, default=sides.CORES)
    flags = parser.parse_args()
    results.deliver("simulator", flags, lambda: measure(flags), tables)
