"""Is the dialogue task trivial, and is it scored rightly? Plain Python judges every transcript.

python -m benchmarks.dialogue_check MULTIWOZ_FOLDER [RUN ...]
"""

import argparse
import math
import sys

import jaxppo
from jaxppo import dialogue
from tests.dialogue import referee
from tests.dialogue.baselines import Random, trivial_policies

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("database")
parser.add_argument("runs", nargs="*", help="trained runs to check as well")
flags = parser.parse_args()

raw, disagreements = referee.read_raw(flags.database), 0
for error_rate in (0.0, 0.15):
    simulator = dialogue.Simulator(database=flags.database, error_rate=error_rate)
    policies = trivial_policies() | {"rule": dialogue.RulePolicy()}
    policies["rule that asks again"] = dialogue.RulePolicy(asks_again=True)
    policies |= {run: jaxppo.load(run) for run in flags.runs}
    for name, report in dialogue.compare(policies, simulator).items():
        successes, measures = referee.judge(report.dialogues, raw)
        differing = sum(d.success != x for d, x in zip(report.dialogues, successes, strict=True))
        unequal = [n for n, x in measures.items() if not math.isclose(x, getattr(report, n))]
        disagreements += differing + len(unequal)
        print(
            f"error rate {error_rate:<5} {name:<28} success {report.success_rate:.3f}  "
            f"verdicts that differ: {differing}  measures that differ: {unequal or 'none'}"
        )
for patience in (1, 2, 3, 5, 20):
    clean = dialogue.Simulator(database=flags.database, patience=patience)
    chance = dialogue.analyze(Random(4), clean).success_rate
    rule = dialogue.analyze(dialogue.RulePolicy(asks_again=True), clean.replace(error_rate=0.15))
    print(f"patience {patience}: random {chance:.3f}, asks again in noise {rule.success_rate:.3f}")
sys.exit(bool(disagreements))
