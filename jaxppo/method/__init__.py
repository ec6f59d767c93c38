"""A paper's method as one object, which adds to PPO what it needs. docs/extending.md builds one."""

from jaxppo.method._interface import Iteration, Method

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.method._running import (
    check_methods,
    coefficients_of,
    heads_of,
    run_hook,
    start_methods,
    with_their_terms,
)

__all__ = ["Iteration", "Method"]
