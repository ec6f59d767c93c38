"""Learning from demonstrations, before PPO starts."""

from jaxppo._control.imitation.reference import WithReference
from jaxppo._control.imitation.settings import Imitation
from jaxppo._control.imitation.stage import Imitator

__all__ = ["Imitation", "Imitator", "WithReference"]
