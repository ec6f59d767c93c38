"""A run's folder and its checkpoints. The runner writes them, and a later task may read them."""

from jaxppo._store.checkpoint import Checkpoint, is_key
from jaxppo._store.checkpoints import Checkpoints
from jaxppo._store.folder import RunFolder

__all__ = ["Checkpoint", "Checkpoints", "RunFolder", "is_key"]
