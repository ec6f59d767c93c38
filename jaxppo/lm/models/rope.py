"""Rotary position embeddings (Su et al., 2021) and their rescalings for long contexts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# "dynamic" and "longrope" change frequency with the length of the sequence, so a completion
# scored in one pass would not get the log-probs with which it was sampled.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclasses.dataclass(frozen=True)
class Rope:
    """Radians per position for each pair of features, and a factor on the rotated vectors."""

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    amplitude: float = 1.0

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Rotates `x` [rows, time, heads, head_size] to `positions` [rows, time]."""
        angles = positions[..., None, None] * jnp.asarray(self.frequencies, jnp.float32)
        cos, sin = self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)
        first, second = jnp.split(x, 2, axis=-1)
        rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
        return rotated.astype(x.dtype)


def make_rope(settings: Mapping[str, Any], head_size: int, max_positions: int) -> Rope:
    """Reads the `rope_parameters` of a transformers config whose type is in `ROPE_TYPES`."""
    frequencies = float(settings["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    kind = settings["rope_type"]
    if kind == "default":
        return Rope(tuple(frequencies.tolist()))

    # Each scaling slows a frequency by `factor`, wholly (1), not at all (0) or in part.
    trained_positions = settings.get("original_max_position_embeddings", max_positions)
    factor = settings["factor"] or max_positions / trained_positions
    slowed, amplitude = np.ones_like(frequencies), 1.0
    if kind == "llama3":
        turns = trained_positions * frequencies / (2 * math.pi)
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        slowed = np.clip((high - turns) / max(high - low, 1e-9), 0, 1)
    elif kind == "yarn":
        slowed = _yarn_ramp(settings, head_size, trained_positions)
        amplitude = _yarn_amplitude(settings, factor)
    return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), amplitude)


def _yarn_ramp(settings: Mapping[str, Any], head_size: int, trained_positions: int) -> np.ndarray:
    def pair_that_turns(turns: float) -> float:
        period = trained_positions / (2 * math.pi * turns)
        return head_size / 2 * math.log(period, settings["rope_theta"])

    start = pair_that_turns(settings.get("beta_fast") or 32)
    end = pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, head_size - 1)
    return np.clip((np.arange(head_size // 2) - start) / (end - start or 1e-3), 0, 1)


def _yarn_amplitude(settings: Mapping[str, Any], factor: float) -> float:
    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    growth = 0.1 * math.log(max(factor, 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
    return 1 + growth
