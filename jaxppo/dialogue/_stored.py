"""Rebuilds a run's simulator from the JSON that the run stores."""

import warnings
from collections.abc import Mapping
from typing import Any

from jaxppo.dialogue._simulator import Simulator


def is_stored_simulator(env: Any) -> bool:
    return isinstance(env, Mapping) and env.get("type") == Simulator.__name__


def from_stored(stored: Mapping[str, Any], **changes: Any) -> Simulator:
    fields = {name: value for name, value in stored.items() if name not in ("type", "digest")}
    try:
        simulator = Simulator(**fields | changes)
    except FileNotFoundError as error:
        if "database" in changes:
            raise
        raise FileNotFoundError(
            f"The run's database cannot be read: {error} If it has moved, name its folder with "
            "`jaxppo analyze --database`, or pass analyze a Simulator."
        ) from None
    if simulator._digest != stored.get("digest"):
        message = (
            f"The records in {simulator.database} differ from those that the run trained on, and "
            "so do the test goals."
        )
        if "database" not in changes:
            raise ValueError(
                f"{message} Restore them. To use these, name their folder with `jaxppo analyze "
                "--database`, or pass analyze a Simulator."
            )
        warnings.warn(message, stacklevel=2)
    return simulator
