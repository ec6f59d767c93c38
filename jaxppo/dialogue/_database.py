"""Reads a folder of MultiWOZ files into clean records."""

import collections
import itertools
import json
import re
import unicodedata
import zlib
from pathlib import Path
from typing import Any, TypeAlias

from jaxppo._utils.messages import suggest
from jaxppo.dialogue._domains import Domain

Record: TypeAlias = dict[str, str]
"""The slots that a domain uses. One whose value is not known is absent."""

_MAX_FILE_BYTES = 32 << 20
_MAX_RECORDS = 20_000
_MAX_VALUES = 5000  # Each costs a bit for each record.
_NOT_KNOWN = ("", "?")
_TIME = re.compile(r"([0-3]?[0-9]|4[0-7]):([0-5][0-9])(:00)?")
_FLEET = "taxi_colors", "taxi_types"


def read_records(folder: Path, domain: Domain) -> list[Record]:
    path = folder / f"{domain.name}_db.json"
    if not path.is_file():
        raise FileNotFoundError(
            f"database has no file {path}. Add it, or leave {domain.name!r} out of domains."
        )
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {_MAX_FILE_BYTES >> 20} MiB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        # As pairs, so that a field which stands twice is seen.
        return clean_records(json.loads(text, object_pairs_hook=_Pairs), domain)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        where = f"near {' '.join(near.split())!r}" if error.doc.strip() else "as it is empty"
        raise ValueError(
            f"{path} is not valid JSON, {where}. {error}. JSON allows no comments, single quotes "
            "or trailing commas."
        ) from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a list of records.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


class _Pairs(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def clean_records(content: Any, domain: Domain) -> list[Record]:
    """Takes what a file holds, and keeps the domain's slots as tidy text."""
    rows = _cars(content) or content
    if not isinstance(rows, list) or not rows:
        raise ValueError("it must hold a list of records, [{...}, {...}], with at least one.")
    _check_count(len(rows))
    used = (domain.identifier, *domain.constraints, *domain.requests)
    slots = {fold(slot): slot for slot in used}
    records = []
    for number, row in enumerate(rows, 1):
        try:
            records.append(_record(row, slots, domain))
        except ValueError as error:
            name = row.get(domain.identifier) if isinstance(row, dict) else None
            named = f" ({name!r:.60})" if name else ""
            raise ValueError(f"record {number}{named} {error}") from None
    for slot in used:
        if not any(slot in record for record in records):
            others = {key[:60] for key in rows[0] if fold(key) not in slots}
            hint = f" {suggest(slot, others)}" if others else ""
            raise ValueError(f"no record has a value for {slot!r}.{hint}")
    for slot in domain.constraints:
        if (values := len({record[slot] for record in records if slot in record})) > _MAX_VALUES:
            raise ValueError(f"{slot!r} has {values:,} values; the limit is {_MAX_VALUES:,}.")
    return records


def fold(text: str) -> str:
    """Normalises case, spacing, Unicode form and a final full stop, so that texts compare equal."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold().removesuffix(".")


def minutes(time: str) -> int:
    return int(time[:2]) * 60 + int(time[3:5])


def _check_count(records: int) -> None:
    if records > _MAX_RECORDS:
        raise ValueError(f"it has {records:,} records; the limit is {_MAX_RECORDS:,}.")


def _record(row: Any, slots: dict[str, str], domain: Domain) -> Record:
    if not isinstance(row, dict):
        raise ValueError(f"is {row!r:.60}, but must be an object, {{...}}.")
    values = collections.defaultdict(set)
    for key, value in getattr(row, "pairs", row.items()):
        if (slot := slots.get(fold(key))) and (text := _text(key, value)) not in _NOT_KNOWN:
            values[slot].add(text)
    record = {}
    for slot, (text, *others) in values.items():
        if others:
            raise ValueError(f"has {slot!r} more than once, with different values.")
        record[slot] = _time(slot, text) if slot in domain.earliest + domain.latest else text
    if domain.identifier not in record:
        raise ValueError(f"has no {domain.identifier!r}, by which it would be offered.")
    return record


def _text(key: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"has {value!r:.60} as {key!r}, which must be a text or a number.")
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return " ".join(str(value).split())


def _time(slot: str, text: str) -> str:
    if not (match := _TIME.fullmatch(text)):
        raise ValueError(f"has {text!r:.60} as {slot!r}, which must be a time such as '17:05'.")
    return f"{match[1]:0>2}:{match[2]}"


def _cars(content: Any) -> list[Record] | None:
    """Expands MultiWOZ's taxi file of colours and makes into records. Others give None."""
    fleet = content[0] if isinstance(content, list) and len(content) == 1 else content
    if not isinstance(fleet, dict):
        return None
    fleet = {fold(key): value for key, value in fleet.items()}
    if not fleet.keys() & _FLEET:
        return None
    for key in _FLEET:
        words = fleet.get(key)
        if not (isinstance(words, list) and words and all(isinstance(w, str) for w in words)):
            raise ValueError(f"record 1 has {words!r:.60} as {key!r}; give a list of texts.")
    _check_count(len(fleet[_FLEET[0]]) * len(fleet[_FLEET[1]]))
    cars = map(" ".join, itertools.product(*(fleet[key] for key in _FLEET)))
    # The file has no phone numbers, only a pattern of ten digits.
    return [{"car": car, "phone": f"{zlib.crc32(ascii(fold(car)).encode()):010}"} for car in cars]
