"""ConvLab-2's MultiWOZ simulator as an env, its demonstrations, and an agent as its policy.

ConvLab-2 is imported on first use. docs/convlab.md says how to install it.
"""

from jaxppo.convlab._demonstrations import human_dialogues, rule_expert
from jaxppo.convlab._env import MultiWOZ, as_policy

__all__ = ["MultiWOZ", "as_policy", "human_dialogues", "rule_expert"]
