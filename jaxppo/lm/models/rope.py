"""Rotary position embeddings (Su et al., 2021) and their rescalings for long contexts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# "dynamic" changes frequency with the length of the sequence, so a completion scored in one pass
# would not get the log-probs with which it was sampled. So does "longrope", past `positions_of`.
ROPE_TYPES = ("default", "linear", "llama3", "longrope", "yarn")


@dataclasses.dataclass(frozen=True)
class Rope:
    """Radians per position for each pair of features, and a factor on the rotated vectors."""

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    amplitude: float = 1.0

    def without_rotation(self) -> "Rope":
        """Returns the identity, for a layer that rotates nothing among others that do."""
        return Rope((0.0,) * len(self.frequencies))


def rotate(x: jax.Array, positions: jax.Array, frequencies: Any, amplitude: Any) -> jax.Array:
    """Rotates the first features of `x` [rows, time, heads, head_size] to `positions`."""
    angles, half = positions[..., None, None] * frequencies, len(frequencies)
    cos, sin = amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate(rotated, -1).astype(x.dtype)


def positions_of(settings: Mapping[str, Any], max_positions: int) -> int:
    """Returns how many positions keep one set of frequencies."""
    is_long = settings["rope_type"] == "longrope"
    return settings["original_max_position_embeddings"] if is_long else max_positions


def make_rope(settings: Mapping[str, Any], head_size: int, max_positions: int) -> Rope:
    """Reads the `rope_parameters` of a transformers config whose type is in `ROPE_TYPES`."""
    frequencies = float(settings["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    kind = settings["rope_type"]
    if kind == "default":
        return Rope(tuple(frequencies.tolist()))

    # Each scaling slows a frequency by `factor`, wholly (1), not at all (0) or in part.
    trained_positions = settings.get("original_max_position_embeddings", max_positions)
    factor = settings.get("factor") or max_positions / trained_positions
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained_positions))
        short = frequencies / settings["short_factor"]
        return Rope(tuple(short.tolist()), settings.get("attention_factor") or usual)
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
