"""Imports a Stable-Baselines3 model that the user has loaded, without importing it or torch."""

from jaxppo._tools.sb3.convert import from_sb3
