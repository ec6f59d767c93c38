"""Many runs at once: grids, their training in lockstep, and their results."""

from jaxppo._sweeps.folder import SweepFolder
from jaxppo._sweeps.grid import caption, label
from jaxppo._sweeps.launch import sweep
from jaxppo._sweeps.results import Member, SummaryRow, SweepResult, without_seed
from jaxppo._sweeps.statistics import iqm_and_interval, mean_and_margin, weights_of

__all__ = [
    "Member",
    "SummaryRow",
    "SweepFolder",
    "SweepResult",
    "caption",
    "iqm_and_interval",
    "label",
    "mean_and_margin",
    "sweep",
    "weights_of",
    "without_seed",
]
