"""What a side's process prints last."""

import importlib.metadata
import json


def report(start, ends, packages, returns=(), **more):
    """Times are `time.time()`: once the imports were done, and as each iteration ended.

    `returns` holds, for each iteration, the sum of the returns of the episodes that ended in it,
    and their number. `more` has, for each iteration of GRPO, the `tokens` that were generated, and
    the `real_shares` of the learner's slots.
    """
    versions = {name: importlib.metadata.version(name) for name in packages}
    record = {"start": start, "ends": list(ends), "returns": list(returns), "versions": versions}
    print(json.dumps(record | more))
