"""Times reading, checking and tokenising chats, up to a million, each size in a process of its own.

python -m benchmarks.loading
"""

import gzip
import json
import tempfile
from pathlib import Path

from benchmarks import results, sides
from benchmarks.tables import number, table
from benchmarks.workloads import Supervised

SIZES = 10_000, 100_000, 1_000_000
_SIDE = sides.Side("jaxppo", "loading")


def measure():
    entries = []
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            with gzip.open(path := Path(folder, "chats.jsonl.gz"), "wt", compresslevel=1) as file:
                file.writelines(json.dumps(chat(index)) + "\n" for index in range(size))
            report = sides.run(_SIDE, Supervised("sft"), data=str(path))
            seconds, more = (
                report["ends"][0] - report["start"],
                report["peak_mb"] - report["start_mb"],
            )
            entries.append(
                {"rows": size, "tokens": report["tokens"], "seconds": seconds, "mb": more}
            )
    return {"machine": sides.machine(), "entries": entries}


def chat(index):
    a, b = divmod(index, 1000)
    said = {"user": f"What is {a} and {b}?", "assistant": f"That makes {a + b}."}
    return {"messages": [{"role": role, "content": text} for role, text in said.items()]}


def tables(record):
    rows = [
        [f"{x['rows']:,}", f"{x['tokens']:,}", *map(number, (x["seconds"], x["mb"]))]
        for x in record["entries"]
    ]
    yield table(["Chats", "Tokens", "Seconds", "More memory at the peak, MB"], rows, labels=0)
    yield f"One run each on {results.hardware(record['machine'])}."


if __name__ == "__main__":
    results.deliver("loading", results.parser(__doc__).parse_args(), measure, tables)
