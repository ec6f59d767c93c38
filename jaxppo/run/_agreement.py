"""Refuses processes that disagree: they would wait for ever, or mix different updates."""

import jax

from jaxppo import _processes, _sharding
from jaxppo._describe import describe, differences
from jaxppo._run_settings import RunSettings

_FREE_BUT_SHARED = (
    *("total_steps", "iterations", "micro_batches", "model_shards", "remat"),
    *("generation_batch_size", "eval_every", "eval_samples", "model"),
)


def check_same_everywhere(config: RunSettings) -> None:
    if _processes.count() > 1:
        _sharding.check_equal_processes(jax.devices())  # Without it, nothing can be gathered.
        first = _processes.gather(describe(config))[0]
        with _processes.together():
            changed = differences(first, config, also=_FREE_BUT_SHARED)
            if changed:
                raise ValueError(f"This process's config is not process 0's: {'; '.join(changed)}.")
