"""The global random generators of Python, NumPy and PyTorch, from which some envs draw."""

import hashlib
import pickle
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def script_seed() -> int:
    """Derives a seed from the states of the global generators, without drawing from them."""
    states = pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))
    return int.from_bytes(hashlib.sha256(states).digest())


def seed_globals(entropy: Sequence[int]) -> None:
    python, numpy, torch = np.random.SeedSequence(entropy).generate_state(3).tolist()
    random.seed(python)
    np.random.seed(numpy)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(torch)


class OwnGenerators:
    """Inside this context the global generators go on from where they last were inside it.

    Outside it, they are as if it had never been entered. Entering it again from inside is free.
    """

    def __init__(self) -> None:
        self._python: Any = random.getstate()
        self._numpy: Any = np.random.MT19937(0)
        self._torch: Any = None
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._swap()

    def __exit__(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._swap()

    def _swap(self) -> None:
        legacy: Any = np.random
        python, numpy = random.getstate(), legacy.get_bit_generator()
        random.setstate(self._python)
        legacy.set_bit_generator(self._numpy)
        self._python, self._numpy = python, numpy
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            torch = generator.get_state()
            if self._torch is not None:
                generator.set_state(self._torch)
            self._torch = torch
