"""The small pure functions that `learner.py` calls."""
