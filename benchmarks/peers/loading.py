"""Builds a fine-tuning task, which reads all of its data and none of the weights."""

import time

import psutil

from benchmarks.peers.report import report
from benchmarks.workloads import from_argument
from jaxppo import lm

work, setting = from_argument()
config = lm.SFTConfig(model=work.model, data=work.rows(1))
with config.build():  # So that imports and the tokenizer count for neither time nor memory.
    start, before = time.time(), psutil.Process().memory_info().rss
with config.replace(data=setting["data"]).build() as task:
    tokens = len(task.collector.examples.tokens)
    report(start, [time.time()], [], tokens=tokens, start_mb=before / 1e6)
