"""Limits on sizes. They are far above any real run's, and catch a slip of the finger at once."""

ROWS = 1 << 18
TOKENS = 1 << 24
RANK = 1 << 14
COUNT = 2**31 - 1
MAX_TOKENS_PER_ROLLOUT = 2**31 - 1
MAX_COMPLETIONS_PER_EVALUATION = 1 << 24
