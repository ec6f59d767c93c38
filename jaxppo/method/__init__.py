"""A paper's method as one object, which adds to PPO what it needs. docs/extending.md builds one."""

from jaxppo.method._interface import Iteration, Method

__all__ = ["Iteration", "Method"]
