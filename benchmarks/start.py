"""A script's processor seconds to its first iteration, with an empty and a filled cache.

python -m benchmarks.start [ENV ...]
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from benchmarks.tables import table


def own_cache(folder):
    """Returns the variables of a process whose compilation cache is jaxppo's, in `folder`."""
    others = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    return others | {"JAX_ENABLE_COMPILATION_CACHE": "true", "XDG_CACHE_HOME": folder}


def two_runs(env, folder):
    """Returns each run's seconds and compilations. The first run's seconds include the imports."""
    from jax._src import compiler  # JAX's public event counts a cache's hits as well.

    import jaxppo

    def first_iteration(_):
        cells.extend([f"{time.process_time() - start:.1f} s", str(xla.call_count)])
        return True

    cells, start, compile_ = [], 0.0, compiler.backend_compile_and_load
    for _ in range(2):
        with mock.patch.object(compiler, "backend_compile_and_load", wraps=compile_) as xla:
            run_dir = tempfile.mkdtemp(dir=folder)
            config = jaxppo.Config(env=env, run_dir=run_dir, callbacks=[first_iteration])
            jaxppo.train(config.replace(num_envs=8, rollout_steps=32, quiet=True))
        start = time.process_time()
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=["CartPole-v1", "gymnasium:CartPole-v1"])
    rows, context = [], multiprocessing.get_context("spawn")
    for env in parser.parse_args().envs:
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, own_cache(folder), clear=True),
        ):
            for cache in ("empty", "filled"):
                with ProcessPoolExecutor(1, context) as process:
                    rows.append([env, cache, *process.submit(two_runs, env, folder).result()])
    print(table(["Env", "Cache", "First train", "Compiled", "Second train", "Compiled"], rows))


if __name__ == "__main__":
    main()
