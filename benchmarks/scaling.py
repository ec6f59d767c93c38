"""What ten times the turns, words or kept checkpoints cost.

python -m benchmarks.scaling
"""

import contextlib
import io
import statistics
import tempfile
import time

import numpy as np

import jaxppo
from benchmarks import results, sides
from benchmarks.tables import number, table
from benchmarks.workloads import Supervised
from jaxppo import lm

REPEATS = 3
KEPT, WINDOW = (100, 1_000), 30


def chats(turns):
    said = [("user", "What is {n} and {row}?"), ("assistant", "That is {n} more than {row}.")]
    return [
        {
            "messages": [
                {"role": role, "content": text.format(n=n, row=row)}
                for n in range(turns // 2)
                for role, text in said
            ]
        }
        for row in range(32)
    ]


def contexts(words):
    """The prompt repeats its context, which the reader has to find there."""
    texts = (" ".join(f"w{(n + row) % 97}" for n in range(words)) for row in range(32))
    return [{"prompt": f"{x} So?", "context": x, "completion": " Yes."} for x in texts]


def seconds_to_load(rows):
    config, times = lm.SFTConfig(model=Supervised("sft").model, data=rows), []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), config.build():
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def seconds_of_an_iteration():
    ends = []
    with tempfile.TemporaryDirectory() as folder:
        config = jaxppo.Config(env="CartPole-v1", num_envs=4, rollout_steps=16, run_dir=folder)
        clock = [lambda _: ends.append(time.perf_counter())]
        steps = 64 * max(KEPT)
        jaxppo.train(config.replace(total_steps=steps, keep_every=1, callbacks=clock, quiet=True))
    return [float(np.median(np.diff(ends[n - WINDOW : n]))) for n in KEPT]


def measure():
    loads = {
        "Loading 32 chats: turns": (chats, (30, 300)),
        "Loading 32 rows that repeat a context: words": (contexts, (200, 2_000)),
    }
    entries = [
        {"what": what, "sizes": sizes, "seconds": [seconds_to_load(make(n)) for n in sizes]}
        for what, (make, sizes) in loads.items()
    ]
    kept = {"what": "An iteration and its saves: kept checkpoints", "sizes": KEPT}
    entries.append(kept | {"seconds": seconds_of_an_iteration()})
    return {"machine": sides.machine(), "entries": entries}


def tables(record):
    rows = [
        [
            x["what"],
            " and ".join(f"{n:,}" for n in x["sizes"]),
            " and ".join(map(number, x["seconds"])),
            f"{x['seconds'][1] / x['seconds'][0]:.1f}",
        ]
        for x in record["entries"]
    ]
    yield table(["Work", "Sizes", "Seconds", "Ratio"], rows)
    yield (
        f"On {results.hardware(record['machine'])}. A load is the median of {REPEATS}, and "
        f"includes opening SmolLM2's tokenizer. An iteration is the median of {WINDOW}."
    )


if __name__ == "__main__":
    results.deliver("scaling", results.parser(__doc__).parse_args(), measure, tables)
