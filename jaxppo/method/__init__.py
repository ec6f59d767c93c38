"""A paper's method as one object, which adds to PPO what it needs. docs/extending.md builds one."""

from jaxppo.method._interface import Iteration, Method

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.method._running import check_methods as check_methods
from jaxppo.method._running import coefficients_of as coefficients_of
from jaxppo.method._running import heads_of as heads_of
from jaxppo.method._running import run_hook as run_hook
from jaxppo.method._running import start_methods as start_methods
from jaxppo.method._running import with_their_terms as with_their_terms

__all__ = ["Iteration", "Method"]
