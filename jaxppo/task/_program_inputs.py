"""Which of a learner's numbers the runner's programs take as arguments, and not as constants."""

import dataclasses

import numpy as np

from jaxppo.learner import Learner


def annealing_length(learner: Learner) -> np.int32 | None:
    """None if `anneal_over` has to stay a constant: a user's code may need a plain number."""
    if type(learner) is not Learner or learner.methods:
        return None
    length = learner.anneal_over
    return np.int32(length) if isinstance(length, int) and length > 0 else None


def without_inputs(learner: Learner) -> Learner:
    """Blanks those numbers, so that learners which can share a program are equal."""
    if type(learner) is not Learner:
        return learner
    schedules = {name: x if callable(x) else 0 for name, x in learner.coefficients.items()}
    length = 1 if annealing_length(learner) else learner.anneal_over
    return dataclasses.replace(learner, coefficients=schedules, anneal_over=length)
