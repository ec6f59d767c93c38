"""Task-oriented dialogue: a compiled user simulator, a rule policy and an analyzer."""

from jaxppo.dialogue._acts import Act
from jaxppo.dialogue._analysis import analyze, compare
from jaxppo.dialogue._domains import Domain
from jaxppo.dialogue._report import Comparison, Measures, Report
from jaxppo.dialogue._rule import RulePolicy
from jaxppo.dialogue._simulator import Simulator
from jaxppo.dialogue._transcripts import Dialogue

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.dialogue._analysis import OVERRIDABLE_FIELDS, AnalysisSettings, shared_simulator
from jaxppo.dialogue._goals import TEST_GOALS
from jaxppo.dialogue._report import SAMPLES
from jaxppo.dialogue._simulator import from_stored, is_stored_simulator

__all__ = [
    "Act",
    "Comparison",
    "Dialogue",
    "Domain",
    "Measures",
    "Report",
    "RulePolicy",
    "Simulator",
    "analyze",
    "compare",
]
