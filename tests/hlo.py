"""Reads a compiled program's text as the operations that one call of it executes."""

import math
import re
from typing import NamedTuple

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_LAUNCHES = ("copy", "custom-call", "fusion", "sort")
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%?(?P<name>[\w.-]+) = (?P<result>.*?) (?P<kind>[a-z][a-z-]*)\((?P<inputs>[^)]*)"
)
_CALLEES = re.compile(r"(?:body|calls|to_apply|_computations?)=(\{[^}]*\}|%?[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Operation(NamedTuple):
    kind: str
    line: str
    shapes: list[tuple[str, tuple[int, ...]]]
    """The type and shape of each result."""
    loops: tuple[int | None, ...]
    """The trips of each loop around it, outermost first; None where the data decide."""
    bodies: tuple[str, ...] = ()
    """The names of those loops."""
    fused: tuple["Operation", ...] = ()
    """What a fusion computes."""
    name: str = ""
    inputs: tuple[str, ...] = ()
    """The names of the operations whose results it takes."""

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

    def visit(name, loops, bodies):
        for instruction in computations[name]:
            kind, line = instruction["kind"], instruction.string
            callees = re.findall(r"[\w.-]+", " ".join(_CALLEES.findall(line)))
            fused = tuple(visit(callees[0], loops, bodies)) if kind == "fusion" else ()
            names = instruction["name"], tuple(re.findall(r"%([\w.-]+)", instruction["inputs"]))
            yield Operation(kind, line, shapes(instruction["result"]), loops, bodies, fused, *names)
            if kind == "while":
                known = _TRIPS.search(line)
                yield from visit(callees[0], (*loops, known and int(known[1])), (*bodies, *callees))
            elif kind in ("async-start", "call", "conditional"):
                for callee in callees:
                    yield from visit(callee, loops, bodies)

    return list(visit(entry, (), ()))


def unfused(operations):
    """With the insides of the fusions too."""
    return [y for x in operations for y in (x, *unfused(x.fused))]


def kernels(operations):
    return sum(x.times for x in operations if x.kind in _LAUNCHES)


def bytes_moved(operations):
    """What all kernels read and write, as if there were no cache, and each read an array once."""
    return sum(x.times * moved for x, moved in bytes_by_kernel(operations))


def bytes_by_kernel(operations):
    sizes = {x.name: _bytes(x.shapes) for x in unfused(operations)}
    for x in (x for x in operations if x.kind in _LAUNCHES):
        if not x.fused:
            is_library = x.kind == "custom-call" and x.shapes[-1][0] in ("s8", "u8")
            results = x.shapes[:-1] if is_library else x.shapes  # The last is scratch space.
            yield x, _bytes(results) + sum(sizes[name] for name in set(x.inputs))
            continue
        read = sum(_read(y.name, x.fused, sizes) for y in x.fused if y.kind == "parameter")
        updates = [y for y in x.fused if y.kind == "dynamic-update-slice"]  # They work in place.
        kept = sum(sizes[y.name] - sizes[y.inputs[1]] for y in updates)
        yield x, read + max(sizes[x.name] - kept, 0)


def _read(name, fused, sizes):
    """How much of an array a fusion reads."""

    def by(user):
        if user.inputs[0] == name and user.kind in ("bitcast", "dynamic-slice", "gather", "slice"):
            return _read(user.name, fused, sizes)
        return 0 if user.inputs[0] == name and user.kind == "dynamic-update-slice" else sizes[name]

    parts = [by(x) for x in fused if name in x.inputs]
    return min(sum(parts), sizes[name]) if parts else sizes[name]


def _bytes(arrays):
    bits = (int(re.match(r"\D*(\d*)", kind)[1] or 8) * math.prod(shape) for kind, shape in arrays)
    return sum(bits) // 8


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


def shapes(text):
    arrays = re.findall(r"(\w+)\[([\d,]*)\]", text)
    return [(kind, tuple(map(int, filter(None, sizes.split(","))))) for kind, sizes in arrays]
