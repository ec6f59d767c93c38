"""`jaxppo export`."""

import dataclasses
from pathlib import Path
from typing import Literal

import jaxppo
from jaxppo._common import Checked, check_local, printable, refuse_unused, setting
from jaxppo._store import RunFolder
from jaxppo.cli._flags import parse, subject


@dataclasses.dataclass(frozen=True)
class _ExportFlags(Checked):
    out: str | None = setting(None, "The folder to write; also OUT. None: one in the run's.")
    checkpoint: Literal["latest", "best"] = setting("latest", "Which weights to export.")
    dtype: Literal["float32", "bfloat16"] = setting(
        "float32", "bfloat16 halves the size, and rounds away the smallest of the learned changes."
    )
    adapter: bool = setting(False, "Write the LoRA adapter alone, for PEFT.")
    model: str | None = setting(None, "Where the run's starting model is, if it has moved.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adapter:
            refuse_unused(self, "an adapter is written in float32", "dtype")


def run(arguments: list[str]) -> None:
    run_dir, rest = subject(arguments, "a run's folder")
    if rest and not rest[0].startswith("-"):
        rest = ["--out", *rest]
    description = "Writes a language model, LoRA merged, as a folder that transformers opens."
    flags = parse(_ExportFlags(), rest, "jaxppo export DIR [OUT]", description)
    check_local(flags.out, "out")  # Now, because loading a model is slow.
    folder = RunFolder(run_dir)
    if (kind := folder.read()["agent"]["kind"]) == "control":
        raise ValueError(
            f"{folder.path} is a {kind} run, and only language models can be exported. "
            "jaxppo.load(run_dir) gives its agent."
        )
    agent = jaxppo.load(run_dir, flags.checkpoint, model=flags.model)
    if flags.adapter:
        out = agent.save_adapter(flags.out or Path(folder.path, "adapter"))
    else:
        out = agent.save_pretrained(flags.out or Path(folder.path, "export"), flags.dtype)
    print(f"exported to {printable(out)}")
