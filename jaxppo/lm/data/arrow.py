"""Restores values from Arrow to what they were before it stored them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxppo._utils.files import is_too_deep
from jaxppo.lm.data import chats

_JSON = "arrow.json"

Places = Any
"""Where a value holds JSON: `_JSON`, a dict for a struct, a list of one for a list, or None."""


def rows_of(batches: Iterable[Any], decode: bool) -> Iterator[dict[str, Any]]:
    """Yields the rows. `decode` parses the JSON in which `datasets` stores mixed types."""
    for batch in batches:
        places = json_places(batch.schema) if decode else {}
        yield from (restored_row(row, places, decode) for row in batch.to_pylist())


def json_places(fields: Iterable[Any]) -> dict[str, Places]:
    # Before pyarrow 19, only a field's metadata names the type.
    return {
        x.name: _JSON if _JSON.encode() in (x.metadata or {}).values() else places_in(x.type)
        for x in fields
    }


def places_in(kind: Any) -> Places:
    if getattr(kind, "extension_name", None) == _JSON:
        return _JSON
    if hasattr(kind, "value_field"):
        return [*json_places([kind.value_field]).values()]
    count = getattr(kind, "num_fields", 0)
    return json_places(map(kind.field, range(count))) if count else None


def restored_row(row: Any, places: Mapping[str, Places], decode: bool) -> Any:
    """Drops the nulls with which Arrow gives each nested table the keys of all the others.

    A null within JSON is the user's own, and stays.
    """
    if not isinstance(row, dict):
        return row
    return {name: _restored(value, places.get(name), decode) for name, value in row.items()}


def _restored(value: Any, places: Places, decode: bool) -> Any:
    if places == _JSON:
        parsed = chats.parse_json(value) if decode and isinstance(value, str) else value
        return value if is_too_deep(parsed) else parsed
    if getattr(value, "dtype", None) == object:  # noqa: E721 (As pandas holds a list of tables.)
        value = value.tolist()
    if isinstance(value, dict):
        inner = places if isinstance(places, dict) else {}
        return {x: _restored(y, inner.get(x), decode) for x, y in value.items() if y is not None}
    if isinstance(value, list):
        item_places = places[0] if isinstance(places, list) else None
        return [_restored(item, item_places, decode) for item in value]
    return value
