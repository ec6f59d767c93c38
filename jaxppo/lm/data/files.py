"""Rows from text files, gzipped or not, and from Parquet, each with its place in the file."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxppo._utils.files import MAX_DEPTH, TOO_DEEP, is_too_deep
from jaxppo.lm.data import arrow
from jaxppo.lm.data.tables import MalformedLine, ReadOptions, Rows, is_table, table_rows

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_ROWS_AT_ONCE = 1024
_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*")


def read_rows(path: Path, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Yields (place, row), where a row is text, a list of messages or a dict of columns."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a prompt-sized name.)
        raise FileNotFoundError(
            f"There is no file {str(path)!r:.200}. Give a file's path, or a list of rows. A text "
            'that ends like the name of a file goes into a row, as in {"text": "notes.txt"}.'
        )
    if path.suffix.lower() == ".parquet":
        yield from ((f"row {n}", row) for n, row in enumerate(_parquet_rows(path, options), 1))
        return
    zipped = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if zipped else path).suffix.lower()
    if suffix not in SUFFIXES or suffix == ".parquet":
        raise ValueError(
            f"{path}: the name must end in one of {', '.join(SUFFIXES)}. All but Parquet may have "
            ".gz after that."
        )
    try:
        with (gzip.open if zipped else open)(path, "rt", encoding="utf-8-sig") as file:
            yield from ((f"line {line}", row) for line, row in _text_rows(file, suffix, options))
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


def _text_rows(file: TextIO, suffix: str, options: ReadOptions) -> Rows:
    is_sheet = suffix == ".txt" and not options.first_edition and is_table(file, options.columns)
    if is_sheet or suffix in (".csv", ".tsv"):
        yield from table_rows(file, ",;\t" if suffix == ".csv" else "\t,;", options)
    elif suffix == ".json":
        yield from _json_rows(file.read())
    elif suffix == ".txt":
        for line, text in enumerate(file, 1):
            if "\0" in text:
                raise MalformedLine(line, "a NUL character, as in UTF-16. Save the file as UTF-8.")
            yield line, text.strip()
    else:
        yield from ((n, _parse(x.rstrip("\n"), n)) for n, x in enumerate(file, 1) if x.strip())


def _parse(text: str, line: int) -> Any:
    """Parses JSON text that begins on this line of its file."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise MalformedLine(
            line + error.lineno - 1,
            f"invalid JSON at column {error.colno} ({error.msg}). A .jsonl file has a whole value "
            'on each line, such as {"prompt": "..."}, and a .json file one list of them.',
        ) from None
    except RecursionError:
        raise MalformedLine(line, TOO_DEEP) from None
    except ValueError:
        raise MalformedLine(line, "a number is too long to read. Put it in quotes.") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
        raise MalformedLine(line, TOO_DEEP)
    return value


def _json_rows(text: str) -> Rows:
    if not isinstance(rows := _parse(text, 1), list):
        raise MalformedLine(1, 'the file must hold one list, such as [{"prompt": "..."}].')
    # The parser keeps no positions, so step over the items again to find each one's line.
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    for row in rows:
        previous, start = start, next(_BEFORE_ITEM.finditer(text, end)).end()
        line += text.count("\n", previous, start)
        end = decoder.raw_decode(text, start)[1]
        yield line, row
