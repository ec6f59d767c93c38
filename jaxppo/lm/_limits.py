"""Limits on sizes. They are far above any real run's, and catch a slip of the finger at once."""

from jaxppo._fields import Limit


def _up_to(most: int) -> Limit:
    return Limit(f"from 1 to {most:,}", lambda x: 1 <= x <= most)


ROWS = _up_to(1 << 18)
TOKENS = _up_to(1 << 24)
RANK = _up_to(1 << 14)
COUNT = _up_to(2**31 - 1)
MAX_TOKENS_PER_ROLLOUT = 2**31 - 1
MAX_COMPLETIONS_PER_EVALUATION = 1 << 24
