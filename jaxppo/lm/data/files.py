"""Rows from text files, gzipped or not, and from Parquet, each with its place in the file."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxppo._utils.files import MAX_DEPTH, TOO_DEEP, is_too_deep
from jaxppo.lm.data import arrow, chats
from jaxppo.lm.data.tables import MalformedLine, ReadOptions, Rows, is_table, table_rows

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_ROWS_AT_ONCE = 1024
_JSON_SPACE = re.compile(r"[ \t\r\n]*")


def read_rows(path: Path, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Yields (place, row), where a row is text, a list of messages or a dict of columns."""
    readers: dict[str, Callable[[TextIO], Rows]] = {
        ".txt": lambda file: _text_rows(file, options),
        ".jsonl": _jsonl_rows,
        ".ndjson": _jsonl_rows,
        ".json": _json_rows,
        ".csv": lambda file: table_rows(file, ",;\t", options),
        ".tsv": lambda file: table_rows(file, "\t,;", options),
    }
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a prompt-sized name.)
        raise FileNotFoundError(
            f"There is no file {str(path)!r:.200}. Give a file's path, or a list of rows. A text "
            'that ends like the name of a file goes into a row, as in {"text": "notes.txt"}.'
        )
    if path.suffix.lower() == ".parquet":
        rows = enumerate(_parquet_rows(path, options), 1)
        yield from ((f"row {number}", row) for number, row in rows)
        return
    zipped = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if zipped else path).suffix.lower()
    if suffix not in readers:
        raise ValueError(
            f"{path}: the name must end in one of {', '.join(SUFFIXES)}. All but Parquet may have "
            ".gz after that."
        )
    try:
        with (gzip.open if zipped else open)(path, "rt", encoding="utf-8-sig") as file:
            yield from ((f"line {line}", row) for line, row in readers[suffix](file))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.object[error.start]:#x}). Save it as UTF-8."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}.") from None
    except MalformedLine as error:
        raise ValueError(f"{path}, line {error.args[0]}: {error.args[1]}") from None


def _parquet_rows(path: Path, options: ReadOptions) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # Slow, and most runs do not need it.

    try:
        with path.open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(_ROWS_AT_ONCE)
            yield from arrow.rows_of(batches, decode=not options.first_edition)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _text_rows(file: TextIO, options: ReadOptions) -> Rows:
    if not options.first_edition and is_table(file, options.columns):
        yield from table_rows(file, "\t,;", options)
        return
    for line, text in enumerate(file, 1):
        if "\0" in text:
            raise MalformedLine(line, "a NUL character, as in UTF-16. Save the file as UTF-8.")
        yield line, text.strip()


def _parse(text: str, line: int) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise MalformedLine(line, TOO_DEEP) from None
    except ValueError:
        raise MalformedLine(line, "a number is too long to read. Put it in quotes.") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
        raise MalformedLine(line, TOO_DEEP)
    return value


def _jsonl_rows(file: TextIO) -> Rows:
    for line, text in enumerate(file, 1):
        if text.strip():
            try:
                yield line, _parse(text, line)
            except json.JSONDecodeError as error:
                raise MalformedLine(
                    line,
                    f"invalid JSON at column {error.pos + 1} ({error.msg}). Each line must be one "
                    'whole value, such as {"prompt": "..."}.',
                ) from None


def _json_rows(file: TextIO) -> Rows:
    text = file.read()
    try:
        rows = _parse(text, 1)
    except json.JSONDecodeError as error:
        is_whole = chats.parse_json(head := text[: error.pos]) not in (None, head)
        hint = " Name a file with one value a line .jsonl." * is_whole
        raise MalformedLine(
            error.lineno, f"invalid JSON at column {error.colno} ({error.msg}).{hint}"
        ) from None
    if not isinstance(rows, list):
        raise MalformedLine(1, 'the file must hold one list, such as [{"prompt": "..."}].')

    # The parser keeps no positions, so step over the items again to find each one's line.
    def skip_space(position: int) -> int:
        space = _JSON_SPACE.match(text, position)
        return space.end() if space else position

    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    for row in rows:
        previous, start = start, skip_space(skip_space(end) + 1)
        line += text.count("\n", previous, start)
        end = decoder.raw_decode(text, start)[1]
        yield line, row
