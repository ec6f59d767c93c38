"""`jaxppo eval` for a run of fine-tuning, of a reward model or of DPO."""

import dataclasses
import json
from typing import Literal

import jaxppo
from jaxppo._config.fields import Checked, setting
from jaxppo._store.folder import RunFolder
from jaxppo.cli._flags import parse
from jaxppo.lm import held_out_files, score_run


@dataclasses.dataclass(frozen=True)
class _EvalFlags(Checked):
    data: str | None = setting(None, "A file or a pattern. None: the run's eval_data.")
    checkpoint: Literal["latest", "best", "reference"] | int = setting(
        "latest", "Which weights to score. The reference is the model before training."
    )
    model: str | None = setting(None, "Where the run's starting model is, if it has moved.")
    json: bool = setting(False, "Print JSON.")


def run(run_dir: str, arguments: list[str]) -> None:
    description = "Gives the loss on held-out data. With --prompts, a language model generates."
    flags = parse(_EvalFlags(), arguments, "jaxppo eval DIR", description)
    record = RunFolder(run_dir).read()
    # A short list is stored whole.
    data = (
        flags.data or held_out_files(record["agent"]["eval_data"]) or record["config"]["eval_data"]
    )
    if not isinstance(data, str | list):
        raise ValueError("The run stored no held-out data, so name a file with --data.")
    params = None
    if flags.checkpoint != "reference":
        params = jaxppo.load(run_dir, flags.checkpoint, model=flags.model).params
    scores = {
        n.removeprefix("eval/"): x for n, x in score_run(record, data, params, flags.model).items()
    }
    if flags.json:
        print(json.dumps(scores))
        return
    count, unit = scores.pop("count"), "pairs" if "accuracy" in scores else "tokens"
    print(
        ", ".join(f"{n} {scores[n]:.4g}" for n in sorted(scores, key=lambda n: n != "loss"))
        + f", over {count:,.0f} {unit}"
    )
