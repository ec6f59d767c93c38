"""Rows from .txt, .jsonl, .json, .csv and .tsv files, each with the line on which it starts."""

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

from jaxppo._common import MAX_DEPTH, TOO_DEEP, is_too_deep
from jaxppo.lm.data.prompt_tables import MalformedLine, Rows, table_rows

SUFFIXES = (".txt", ".jsonl", ".json", ".csv", ".tsv")

_JSON_SPACE = re.compile(r"[ \t\r\n]*")


def read_rows(path: Path, prompt_columns: Sequence[str], legacy: bool = False) -> Rows:
    """Yields (line, row), where a row is text, a list of messages or a dict of columns."""
    readers: dict[str, Callable[[TextIO], Rows]] = {
        ".txt": _text_rows,
        ".jsonl": _jsonl_rows,
        ".json": _json_rows,
        ".csv": lambda file: table_rows(file, ",;\t", prompt_columns, legacy),
        ".tsv": lambda file: table_rows(file, "\t,;", prompt_columns, legacy),
    }
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a prompt-sized name.)
        raise FileNotFoundError(
            f"There is no prompt file {str(path)!r:.200}. Give a file's path, or a list of prompts."
        )
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path}: a prompt file's name must end in one of {', '.join(SUFFIXES)}.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from readers[path.suffix.lower()](file)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.object[error.start]:#x}). Save it as UTF-8."
        ) from None
    except MalformedLine as error:
        raise ValueError(f"{path}, line {error.args[0]}: {error.args[1]}") from None


def _text_rows(file: TextIO) -> Rows:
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
        hint = " Name a file with one value a line .jsonl." if error.msg == "Extra data" else ""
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
