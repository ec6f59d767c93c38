"""`jaxppo analyze`."""

import dataclasses
import itertools
import json
from typing import Any

import jaxppo
from jaxppo._config.fields import Limit, setting
from jaxppo.cli._flags import parse, subjects
from jaxppo.dialogue import (
    OVERRIDABLE_FIELDS,
    SAMPLES,
    TEST_GOALS,
    AnalysisSettings,
    RulePolicy,
    compare,
    shared_simulator,
)

_CHECKPOINTS = "latest", "best", "imitation"


@dataclasses.dataclass(frozen=True)
class _AnalyzeFlags(AnalysisSettings):
    checkpoint: tuple[str, ...] = setting(
        ("latest",), f"Which weights of each run to score: any of {', '.join(_CHECKPOINTS)}."
    )
    rule: bool = setting(False, "Score the rule policy too, as the baseline.")
    rule_asks_again: bool = setting(
        False, "Score the rule that asks again when in doubt, as the baseline. It is the stronger."
    )
    database: str | None = setting(None, "The database's folder. None: the run's own.")
    error_rate: float | None = setting(None, "The chance of mishearing. None: the run's own.")
    patience: int | None = setting(None, "The user's patience. None: the run's own.")
    max_turns: int | None = setting(None, "The limit on turns. None: the run's own.")
    samples: int | None = setting(
        None,
        f"Dialogues to show of each policy. None: {SAMPLES}, or 0 in a comparison.",
        Limit(f"from 0 to {TEST_GOALS}", lambda x: 0 <= x <= TEST_GOALS),
    )
    json: bool = setting(False, "Print JSON.")


def run(arguments: list[str]) -> None:
    folders, rest = subjects(arguments, "a dialogue run's folder")
    description = "Scores dialogue runs on the test goals, and compares them if there are several."
    flags = parse(_AnalyzeFlags(), rest, "jaxppo analyze DIR [DIR ...]", description)
    if not flags.checkpoint:
        raise ValueError(f"--checkpoint needs at least one of {', '.join(_CHECKPOINTS)}.")

    policies: dict[str, Any] = {}
    if flags.rule_asks_again:
        policies["rule that asks again"] = RulePolicy(asks_again=True)
    if flags.rule:
        policies["rule policy"] = RulePolicy()
    for folder, checkpoint in itertools.product(folders, flags.checkpoint):
        name = folder if len(flags.checkpoint) == 1 else f"{folder}:{checkpoint}"
        policies[name] = jaxppo.load(folder, checkpoint)
    changes = {n: getattr(flags, n) for n in OVERRIDABLE_FIELDS if getattr(flags, n) is not None}
    simulator = shared_simulator(policies, **changes)
    reports = compare(policies, simulator, deterministic=flags.deterministic, seed=flags.seed)

    shown = reports if len(reports) > 1 else reports[name]
    options = {} if flags.samples is None else {"samples": flags.samples}
    print(json.dumps(shown.to_dict(**options)) if flags.json else shown.text(**options))
