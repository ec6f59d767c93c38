"""A run's folder and its checkpoints. The runner writes them, and a later task may read them."""

from jaxppo._store.checkpoint import Checkpoint, is_key
from jaxppo._store.checkpoints import Checkpoints
from jaxppo._store.folder import FORMAT_VERSION, RunFolder
from jaxppo._store.migrations import upgraded
from jaxppo._store.stack import Stack, restacked, stand_in, unstacked

__all__ = [
    "FORMAT_VERSION",
    "Checkpoint",
    "Checkpoints",
    "RunFolder",
    "Stack",
    "is_key",
    "restacked",
    "stand_in",
    "unstacked",
    "upgraded",
]
