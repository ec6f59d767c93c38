"""Rows from .csv and .tsv files, whether a program wrote them or a person typed them."""

import csv
import itertools
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from jaxppo._utils.messages import printable

Rows = Iterator[tuple[int, Any]]

_MAX_CELL_LENGTH = 2**31 - 1
_SNIFFED_LINES = 20
_SEPARATOR = re.compile(r'"?sep=([^"])"?\1*', re.IGNORECASE)  # Excel's first line.


class ReadOptions(NamedTuple):
    """How a file is read."""

    columns: Sequence[str]
    """A table's header must have one of them."""
    exact: Collection[str] | None = None
    """The columns whose cells keep their spaces, as texts that are joined must. None: all."""
    first_edition: bool = False
    """See `TokenizationSettings.edition`."""
    legacy: bool = False
    """Cells are what the csv module alone makes of the file."""


class MalformedLine(Exception):
    """Its arguments are the line and what is wrong with it."""


class _Record(NamedTuple):
    line: int
    cells: list[str]
    raw: list[str]
    """Its lines as they stand in the file."""


def column_key(name: object) -> str:
    """Normalises a column's name, because headers that are typed vary in case and spaces."""
    return str(name).strip().casefold()


def is_table(file: TextIO, columns: Sequence[str]) -> bool:
    """Returns whether a .txt file begins with a header, as one that a spreadsheet saved does.

    Raises:
        MalformedLine: if it is a table, but of unknown columns.
    """
    numbered = ((line, x.rstrip("\r\n")) for line, x in enumerate(file, 1) if x.strip())
    lines = list(itertools.islice(numbered, _SNIFFED_LINES))
    file.seek(0)
    if len(lines) < 2:
        return False
    line, first = lines[0]
    for delimiter in "\t,;":
        names = [column_key(name).strip('"') for name in first.split(delimiter)]
        # A sentence may begin with "Text, ".
        is_sentence = delimiter != "\t" and " " in first.strip()
        if _SEPARATOR.fullmatch(first) or (not is_sentence and {*names} & {*columns}):
            return True
    if "\t" in first.strip() and len({text.count("\t") for _, text in lines}) == 1:
        raise MalformedLine(
            line,
            f"tabs divide the lines as in a table, but no header names one of {list(columns)}. "
            "Add a header, or keep texts with tabs in a .jsonl file.",
        )
    return False


def table_rows(file: TextIO, delimiters: str, options: ReadOptions) -> Rows:
    """Yields each row with its line. All cells stay text."""
    delimiter, (_, header, raw), records = _find_header(file, delimiters, options.columns)
    is_spaced_out = f"{delimiter} " in raw[0] or f" {delimiter}" in raw[0]
    keys = list(map(column_key, header))
    keeps = [len(header) > 1 and (options.exact is None or key in options.exact) for key in keys]
    warned: set[str] = set()
    for record in records:
        line, cells, raw = record
        if not any(cells):
            yield line, ""
            continue
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            raise MalformedLine(
                line,
                f"{len(cells)} cells under a header of {len(header)}. Fill every column, and put "
                f"double quotes around text that contains {delimiter!r}.",
            )
        if any(keeps):
            exact = _with_spaces(record, delimiter)
            exact = _without_padding(keys, exact, options.first_edition) if is_spaced_out else exact
            cells = [x if keep else x.strip() for x, keep in zip(exact, keeps, strict=False)]
        if not options.legacy:
            if len(header) == 1 and not raw[0].lstrip().startswith('"'):
                cells = [raw[0].strip()]  # With one column, a last comma divides nothing.
            warning = _merged_rows(record, header, delimiter)
            lost = _lost_text(record, header, delimiter, options.columns)
            if lost and not options.first_edition:
                raise MalformedLine(line, lost)
            if warning and warning not in warned:
                warned.add(warning)
                warnings.warn(f"{printable(file.name)}, line {line}: {warning}", stacklevel=2)
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _with_spaces(record: _Record, delimiter: str) -> list[str]:
    """Returns the cells with their spaces, but for those that end a line or precede a quote."""
    lines = [*record.raw[:-1], record.raw[-1].rstrip(" \r\n")]
    exact = _next_cells(csv.reader(lines, delimiter=delimiter)) or []
    return exact if [cell.strip() for cell in exact] == record.cells else record.cells


def _without_padding(keys: list[str], cells: list[str], first_edition: bool) -> list[str]:
    """Strips the cells, but keeps one space between a prompt and the answer after it."""
    first = keys.index("prompt") + 1 if "prompt" in keys else len(cells)
    filled = [key for key, cell in zip(keys, cells, strict=False) if cell.strip()]
    if not first_edition and any(x.startswith(("system", "history", "tools")) for x in filled):
        first = len(cells)  # The row is a chat, whose template separates them.
    return [" " * (i >= first and x[:1] == " ") + x.strip() for i, x in enumerate(cells)]


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    usual_limit = csv.field_size_limit(_MAX_CELL_LENGTH)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(usual_limit)  # It is the whole process's.


def _merged_rows(record: _Record, header: list[str], delimiter: str) -> str | None:
    """Returns a warning if a stray quote may have merged rows, and raises if it surely has."""
    lines = [text for text in record.raw if text.strip()]
    if len(lines) > 1 and all(text.count(delimiter) == len(header) - 1 for text in lines):
        merged = (
            "a double quote opens a cell that runs over lines which look like rows of their own. "
            "If it is part of the text, put quotes around its cell and double it; a .jsonl file "
            "takes any text."
        )
        is_indented = any(text.startswith("\t") for text in lines[1:])  # As quoted code is.
        if delimiter == "\t" and len(header) > 1 and not is_indented:
            raise MalformedLine(record.line, merged)
        if delimiter == "\t" or len(header) > 1:
            return merged
    return None


def _lost_text(
    record: _Record, header: list[str], delimiter: str, prompt_columns: Sequence[str]
) -> str | None:
    lines = [text for text in record.raw if text.strip()]
    last = max(index for index, name in enumerate(header) if name)
    if any(record.cells[last + 1 :]):
        return f"text after the last named column. Name its column, or quote the {delimiter!r}."
    is_prompt = last > 0 and column_key(header[-1]) in prompt_columns
    is_quoted = lines[-1].rstrip().rstrip(delimiter).endswith('"')
    if is_prompt and len(record.cells) > len(header) and delimiter != "\t" and not is_quoted:
        return (
            f"the {delimiter!r} after the prompt may be part of it. Quote the prompt, or remove it."
        )
    return None


def _find_header(
    file: TextIO, delimiters: str, prompt_columns: Sequence[str]
) -> tuple[str, _Record, Iterator[_Record]]:
    """Finds the header, and the delimiter under which it names a prompt column."""
    header: list[str] = []
    line = 1
    declared = _SEPARATOR.fullmatch(file.readline().rstrip("\n"))
    for delimiter in declared[1] if declared else delimiters:
        file.seek(0)
        records = _records(file, delimiter)
        if declared:
            next(records)
        try:
            line, header, raw = next((x for x in records if any(x.cells)), _Record(1, [], []))
        except MalformedLine:
            continue
        if any(column_key(name) in prompt_columns for name in header):
            break
    else:
        raise MalformedLine(
            line,
            f"the first row must be a header with one of the columns {list(prompt_columns)}, but "
            f"it is {delimiter.join(header)!r:.100}.",
        )
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise MalformedLine(line, f"the header {names} names a column twice.")
    return delimiter, _Record(line, header, raw), records


def _records(file: TextIO, delimiter: str) -> Iterator[_Record]:
    raw: list[str] = []

    def lines() -> Iterator[str]:
        for text in file:
            raw.append(text)
            yield text

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        while (cells := _next_cells(reader)) is not None:
            yield _Record(line, [cell.strip() for cell in cells], raw.copy())
            line += len(raw)
            raw.clear()
    except csv.Error as error:
        problem = str(error).replace("\t", "\\t")
        raise MalformedLine(
            line,
            f"{problem}. A cell that starts with a double quote must end with one, with the "
            "quotes inside it doubled; a .jsonl file takes any text.",
        ) from None
