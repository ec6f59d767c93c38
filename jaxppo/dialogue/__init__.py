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
from jaxppo.dialogue._analysis import OVERRIDABLE_FIELDS as OVERRIDABLE_FIELDS
from jaxppo.dialogue._analysis import AnalysisSettings as AnalysisSettings
from jaxppo.dialogue._analysis import shared_simulator as shared_simulator
from jaxppo.dialogue._goals import TEST_GOALS as TEST_GOALS
from jaxppo.dialogue._report import SAMPLES as SAMPLES
from jaxppo.dialogue._simulator import from_stored as from_stored
from jaxppo.dialogue._simulator import is_stored_simulator as is_stored_simulator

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
