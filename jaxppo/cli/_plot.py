"""`jaxppo plot`."""

import dataclasses

from jaxppo._tools.plots import PlotOptions, plot
from jaxppo._utils.messages import printable
from jaxppo.cli._flags import parse, subjects


def run(arguments: list[str]) -> None:
    folders, rest = subjects(arguments, "the folder of a run or a sweep")
    description = "Draws learning curves, with bands over seeds, and a health page."
    options = parse(PlotOptions(), rest, "jaxppo plot DIR [DIR ...]", description)
    for path in plot(*folders, **dataclasses.asdict(options)):
        print(printable(path))
