"""`jaxppo plot`."""

import dataclasses
import itertools

from jaxppo._tools.plots import PlotOptions, plot
from jaxppo._utils.messages import printable
from jaxppo.cli._flags import parse, subject


def run(arguments: list[str]) -> None:
    first, rest = subject(arguments, "the folder of a run or a sweep")
    others = list(itertools.takewhile(lambda argument: not argument.startswith("-"), rest))
    description = "Draws learning curves, with bands over seeds, and a health page."
    options = parse(PlotOptions(), rest[len(others) :], "jaxppo plot DIR [DIR ...]", description)
    for path in plot(first, *others, **dataclasses.asdict(options)):
        print(printable(path))
