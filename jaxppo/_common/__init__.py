"""Plain plumbing for every floor. Env workers import it, so it must not import JAX."""

from jaxppo._common.declarations import Entry, Keywords
from jaxppo._common.digests import Digest, holds_digest, salted
from jaxppo._common.extras import require
from jaxppo._common.fields import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Checked,
    Limit,
    alternatives,
    as_preset,
    check_names,
    chosen_by_preset,
    is_private,
    refuse_unused,
    set_aside,
    setting,
    suggest,
    typable_options,
    with_default,
)
from jaxppo._common.files import write_json
from jaxppo._common.importing import import_from_here, import_named
from jaxppo._common.metric_names import names_under
from jaxppo._common.moved import forward_old_modules
from jaxppo._common.nesting import MAX_DEPTH, TOO_DEEP, is_too_deep
from jaxppo._common.overrides import (
    changed,
    changed_by_table,
    has_fields,
    is_within,
    optional_part,
    part_to_change,
    read_value,
    value_at,
)
from jaxppo._common.parameters import home_of, names_taken
from jaxppo._common.paths import check_local, is_url, local_path
from jaxppo._common.text import causes, counted, printable, printable_errors, shown
from jaxppo._common.warn import Once, TrainingWarning

__all__ = [
    "FRACTION",
    "MAX_DEPTH",
    "NON_NEGATIVE",
    "POSITIVE",
    "TOO_DEEP",
    "Checked",
    "Digest",
    "Entry",
    "Keywords",
    "Limit",
    "Once",
    "TrainingWarning",
    "alternatives",
    "as_preset",
    "background",
    "causes",
    "changed",
    "changed_by_table",
    "check_local",
    "check_names",
    "chosen_by_preset",
    "counted",
    "declarations",
    "files",
    "forward_old_modules",
    "has_fields",
    "holds_digest",
    "home_of",
    "import_from_here",
    "import_named",
    "is_private",
    "is_too_deep",
    "is_url",
    "is_within",
    "local_path",
    "names_taken",
    "names_under",
    "optional_part",
    "part_to_change",
    "printable",
    "printable_errors",
    "read_value",
    "refuse_unused",
    "require",
    "salted",
    "set_aside",
    "setting",
    "shown",
    "suggest",
    "typable_options",
    "value_at",
    "with_default",
    "write_json",
]
