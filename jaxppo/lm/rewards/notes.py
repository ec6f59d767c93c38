"""What a reward function may log besides its scores."""

import json
import numbers
from collections.abc import Sequence
from typing import Any


class Notes:
    """Holds plain JSON data, which processes can exchange."""

    def __init__(self, rows: int) -> None:
        self.metrics: dict[str, list[float]] = {}
        self.extras: list[dict[str, Any]] = [{} for _ in range(rows)]

    def log_metric(self, name: str, value: Any) -> None:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, numbers.Real):
            raise ValueError(f"log_metric got {value!r:.100} for {name!r}; give a number.")
        self.metrics.setdefault(str(name), []).append(float(number))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != len(self.extras):
            raise ValueError(
                f"log_extra got {len(values)} values of {column!r} for {len(self.extras)} "
                "completions; give one for each."
            )
        for extras, value in zip(self.extras, as_json_data(list(values)), strict=True):
            extras[str(column)] = value


def as_json_data(value: Any) -> Any:
    """What JSON does not know becomes text, and a number that is not finite None."""
    text = json.dumps(
        value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x), skipkeys=True
    )
    return json.loads(text, parse_constant=lambda _: None)
