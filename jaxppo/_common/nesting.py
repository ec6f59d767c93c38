"""A limit on how deeply a file's lists and tables may nest, well short of Python's own."""

from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"lists and tables are nested more than {MAX_DEPTH} deep, which is the limit."


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        ]
        if not nested:
            return False
        level = [item for items in nested for item in items]
    return True
