"""Pictures of runs: learning curves and video."""

from jaxppo._plots.figures import PlotOptions, plot
from jaxppo._plots.video import record_video

__all__ = ["PlotOptions", "plot", "record_video"]
