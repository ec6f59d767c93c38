"""The runner. All of it is private; `jaxppo` exports what users need."""

from jaxppo.run import compilation
from jaxppo.run.bookkeeping import Run
from jaxppo.run.display import Display, plan
from jaxppo.run.folder_guard import check_same_task, check_usable, warn_of_a_gap
from jaxppo.run.health import Diverged
from jaxppo.run.logs import read_history
from jaxppo.run.loop import AnyRun, run_to_the_end
from jaxppo.run.memory_plan import dry_run
from jaxppo.run.pack_start import PackStarter, stacked
from jaxppo.run.packed import PackedRuns, PackMember, PackStart
from jaxppo.run.progress import Progress
from jaxppo.run.results import Result
from jaxppo.run.sameness import compare, declared_in, has_same_value
from jaxppo.run.signals import DeferredSignals
from jaxppo.run.start import Starter
from jaxppo.run.training import open_run, train, train_with
from jaxppo.run.unpacking import unpack
