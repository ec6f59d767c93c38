"""A package in its own right, so that an installed one of this name cannot hide it."""

import os

# No benchmark finds programs that an earlier one compiled, or leaves any in the home folder.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")
