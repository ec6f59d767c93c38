"""What the command line costs before it trains, and what logs and checkpoints cost while it does.

python -m benchmarks.overheads
"""

import dataclasses
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

import jaxppo
from benchmarks import results, sides
from benchmarks.peers.ours import control
from benchmarks.start import own_cache
from benchmarks.tables import table
from benchmarks.workloads import WORKLOADS
from jaxppo.run.bookkeeping import Run

# Long enough for a checkpoint by the clock, beside the one at the end.
ITERATIONS = 30_000


def seconds_to_first_iteration(folder):
    """A run names its folder as soon as that iteration is over."""
    command = [sys.executable, "-m", "jaxppo", "train", "cartpole"]
    environment = own_cache(folder) | {"PYTHONPATH": str(sides.ROOT)}
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        seen = {line.partition(b" ")[0]: time.perf_counter() for line in process.stdout}
    return seen[b"folder"] - start


def bookkeeping(folder):
    """Times all that the runner does between two calls of the compiled program."""
    record, spans = Run.record, []

    def timed(*arguments):
        start = time.perf_counter()
        going = record(*arguments)
        spans.append((start, time.perf_counter()))
        return going

    config = control(dataclasses.replace(WORKLOADS["small"], iterations=ITERATIONS))
    with mock.patch.object(Run, "record", timed):
        jaxppo.train(config.replace(run_dir=f"{folder}/long", quiet=True))
    return {"whole": spans[-1][1] - spans[0][0], "spent": sum(end - start for start, end in spans)}


def measure():
    with tempfile.TemporaryDirectory() as folder:
        starts = [seconds_to_first_iteration(folder) for _ in range(6)]
        return {"machine": sides.machine(), "starts": starts, "bookkeeping": bookkeeping(folder)}


def tables(record):
    (cold, *warm), spent = record["starts"], record["bookkeeping"]
    yield table(
        ["", "Measured"],
        [
            ["`jaxppo train cartpole`, from launch to the end of iteration 1", f"{cold:.1f} s"],
            [
                f"The same with its cache filled: the median and range of {len(warm)}",
                f"{statistics.median(warm):.1f} s, {min(warm):.1f} to {max(warm):.1f}",
            ],
            [
                f"Logs and checkpoints at their defaults, in {spent['whole']:.0f} s of `small`",
                f"{spent['spent'] / spent['whole']:.1%}",
            ],
        ],
    )
    yield f"On {results.hardware(record['machine'])}."


if __name__ == "__main__":
    results.deliver("overheads", results.parser(__doc__).parse_args(), measure, tables)
