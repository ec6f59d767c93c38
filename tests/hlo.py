"""Reads a compiled program's text as the operations that one call of it executes."""

import math
import re
from typing import NamedTuple

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_LAUNCHES = ("copy", "custom-call", "fusion", "sort")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?[\w.-]+ = (?P<result>.*?) (?P<kind>[a-z][a-z-]*)\(")
_CALLEES = re.compile(r"(?:body|calls|to_apply|_computations?)=(\{[^}]*\}|%?[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Operation(NamedTuple):
    kind: str
    line: str
    shapes: list[tuple[str, tuple[int, ...]]]
    """The type and shape of each result."""
    loops: tuple[int | None, ...]
    """The trips of each loop around it, outermost first; None where the data decide."""

    @property
    def times(self):
        """A loop whose length the data decide counts as one trip."""
        return math.prod(trips or 1 for trips in self.loops)


def operations(compiled):
    """Lists what the device is asked to do. Every side of a branch is counted."""
    computations, entry = {}, None
    for line in compiled.as_text().splitlines():
        if header := re.match(r"(ENTRY )?%?([\w.-]+) \(.*\{$", line):
            lines = computations[header[2]] = []
            entry = header[2] if header[1] else entry
        elif computations and (instruction := _INSTRUCTION.match(line)):
            lines.append(instruction)

    def visit(name, loops):
        for instruction in computations[name]:
            kind, line = instruction["kind"], instruction.string
            yield Operation(kind, line, _shapes(instruction["result"]), loops)
            if kind in ("async-start", "call", "conditional", "while"):
                known = _TRIPS.search(line)
                inner = (*loops, known and int(known[1])) if kind == "while" else loops
                for callee in re.findall(r"[\w.-]+", " ".join(_CALLEES.findall(line))):
                    yield from visit(callee, inner)

    return list(visit(entry, ()))


def kernels(operations):
    return sum(x.times for x in operations if x.kind in _LAUNCHES)


def waits(operations):
    """Branches, loops whose length the data decide, and callbacks: each stops for the host."""
    return [
        x
        for x in operations
        if x.kind == "conditional"
        or (x.kind == "while" and not _TRIPS.search(x.line))
        or (x.kind == "custom-call" and re.search(r'custom_call_target="\w*callback', x.line))
    ]


def collectives(operations):
    return [x for x in operations if x.kind.removesuffix("-start") in COLLECTIVES]


def _shapes(result):
    arrays = re.findall(r"(\w+)\[([\d,]*)\]", result)
    return [(kind, tuple(map(int, filter(None, sizes.split(","))))) for kind, sizes in arrays]
