"""Pictures of runs: learning curves and video."""

from jaxppo._tools.plots.figures import PlotOptions, plot
from jaxppo._tools.plots.video import record_video
