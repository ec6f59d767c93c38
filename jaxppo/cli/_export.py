"""`jaxppo export`."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import jaxppo
from jaxppo._config.fields import Checked, refuse_unused, setting
from jaxppo._store.folder import RunFolder
from jaxppo._utils.files import check_local
from jaxppo._utils.messages import printable
from jaxppo.cli._flags import parse, subject


@dataclasses.dataclass(frozen=True)
class _ExportFlags(Checked):
    out: str | None = setting(None, "The file or folder to write; also OUT. None: in the run's.")
    checkpoint: Literal["latest", "best", "imitation"] | int = setting(
        "latest", "Which weights to export. A number is an iteration that was kept."
    )
    group: str | None = setting(None, "Whose policy to export, if the env's agents have several.")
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
    description = (
        "Writes an env's policy as an ONNX file, or a language model, LoRA merged, as a folder "
        "that transformers opens."
    )
    flags = parse(_ExportFlags(), rest, "jaxppo export DIR [OUT]", description)
    check_local(flags.out, "out")  # Now, because loading a model is slow.
    folder = RunFolder(run_dir)
    export = _policy if folder.read()["agent"]["kind"] == "control" else _language_model
    print(f"exported to {printable(export(folder.path, flags))}")


def _policy(run_dir: Path, flags: _ExportFlags) -> Path:
    refuse_unused(flags, "the run is no language model's", "dtype", "adapter", "model")
    agent: Any = jaxppo.load(run_dir, flags.checkpoint)
    if not isinstance(agent, jaxppo.Team):
        refuse_unused(flags, "the run's env has one agent", "group")
    elif flags.group is not None:
        try:
            agent = agent[flags.group]
        except KeyError as error:
            raise ValueError(*error.args) from None
    return jaxppo.export_onnx(agent, flags.out or run_dir / "policy.onnx")


def _language_model(run_dir: Path, flags: _ExportFlags) -> Path:
    refuse_unused(flags, "the run is a language model's", "group")
    if (flags.out or "").lower().endswith(".onnx"):
        raise ValueError("A language model is exported as a folder for transformers, not as ONNX.")
    agent: Any = jaxppo.load(run_dir, flags.checkpoint, model=flags.model)
    if flags.adapter:
        return agent.save_adapter(flags.out or run_dir / "adapter")
    return agent.save_pretrained(flags.out or run_dir / "export", flags.dtype)
