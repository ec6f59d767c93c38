"""Keeps `from jaxppo.agent import Agent` working."""

from jaxppo._control import Agent

__all__ = ["Agent"]
