"""The speeds that jaxppo aims for on a card. A miss shows in the report, and fails nothing."""

import dataclasses

from benchmarks.accelerator.stages import ASYNC, CARD_OFF, COMPILED


@dataclasses.dataclass(frozen=True)
class Target:
    workload: str
    least: float
    """jaxppo's speed over that of the fastest of the `others`."""
    others: tuple[str, ...]
    whole: bool = False
    """Whether the start and the end count."""
    side: str = "jaxppo"

    def speed(self, timing):
        return 1 / timing["whole_seconds"] if self.whole else timing["steps_per_second"]

    def __str__(self):
        return (
            f"{self.side} at {self.least:g} times the speed of {' and of '.join(self.others)}, "
            f"{'over the whole run' if self.whole else 'once compiled'}"
        )


_PYTORCH = COMPILED, "PyTorch"
TARGETS = [
    *(Target(name, 2, _PYTORCH) for name in ("wide-large", "wide-large-bf16", "seeds")),
    Target("seeds", 1, _PYTORCH, whole=True),
    *(Target(name, 1, (f"jaxppo {CARD_OFF}",)) for name in ("halfcheetah", "gym-cartpole")),
    *(Target("pong", 0.85, ("ALE alone",), side=x) for x in ("jaxppo", f"jaxppo {ASYNC}")),
]


def measured(timings):
    """`timings` has a timing, or None, for the workload and label of each stage that was chosen."""
    for target in TARGETS:
        if (target.workload, target.side) not in timings:
            continue
        found = {x: timings.get((target.workload, x)) for x in (target.side, *target.others)}
        if missing := [label for label, timing in found.items() if not timing]:
            figure, outcome = f"no timing of {', '.join(missing)}", "not measured"
        else:
            ours, *others = map(target.speed, found.values())
            ratios = [ours / other for other in others]
            figure = " and ".join(f"{ratio:.2f}" for ratio in ratios)
            outcome = "met" if min(ratios) >= target.least else "missed"
        yield {
            "workload": target.workload,
            "target": str(target),
            "measured": figure,
            "outcome": outcome,
        }
