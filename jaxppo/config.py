"""Keeps `from jaxppo.config import Config` working."""

from jaxppo._control import Config

__all__ = ["Config"]
