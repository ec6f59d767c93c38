"""Many runs at once: grids, their training in lockstep, and their results."""

from jaxppo._tools.sweeps.folder import SweepFolder
from jaxppo._tools.sweeps.grid import caption, label
from jaxppo._tools.sweeps.launch import sweep
from jaxppo._tools.sweeps.results import Member, SummaryRow, SweepResult, without_seed
from jaxppo._tools.sweeps.statistics import iqm_and_interval, mean_and_margin, weights_of
