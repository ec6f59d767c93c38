"""Refuses processes that disagree: they would wait for ever, or mix different updates."""

import jax

from jaxppo._config.description import describe, differences
from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes, sharding
from jaxppo._store.digests import salted
from jaxppo.run.sameness import listed

_FREE_BUT_SHARED = (
    *("total_steps", "iterations", "micro_batches", "model_shards", "remat"),
    *("generation_batch_size", "micro_batch_tokens", "eval_every", "eval_samples", "model"),
    "passes",
)


def check_same_everywhere(config: RunSettings) -> None:
    if processes.count() > 1:
        sharding.check_equal_processes(jax.devices())  # Without it, nothing can be gathered.
        first = processes.gather(salted(describe(config), ""))[0]
        with processes.sharing_failures():
            changed = differences(first, config, also=_FREE_BUT_SHARED)
            if changed:
                raise ValueError(f"This process's config is not process 0's: {listed(changed)}.")
