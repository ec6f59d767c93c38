"""`python docs/make_fields.py` writes reference/fields.md from the configs' own fields."""

import dataclasses
import inspect
from pathlib import Path

import jaxppo
from jaxppo import lm, networks
from jaxppo._config.fields import default_of
from jaxppo._config.run_settings import RunSettings

PAGE = Path(__file__).parent / "reference" / "fields.md"
CLASSES = {
    "Config": jaxppo.Config,
    "networks.MLP": networks.MLP,
    "networks.CNN": networks.CNN,
    "networks.GRU": networks.GRU,
    "networks.LSTM": networks.LSTM,
    "networks.MinGRU": networks.MinGRU,
    "networks.Memory": networks.Memory,
    "networks.Head": networks.Head,
    "Imitation": jaxppo.Imitation,
    **{f"lm.{x.__name__}": x for x in (lm.RLHFConfig, lm.SFTConfig, lm.RewardConfig, lm.DPOConfig)},
    "lm.LoRA": lm.LoRA,
    "lm.RewardModel": lm.RewardModel,
}
_INTRODUCTION = """<!-- make_fields.py writes this page. Change a field's help text, and run it. -->

# Fields

Each field is a keyword in Python, a key in a TOML file and, if it can be typed, a flag:
`total_steps` is `--total-steps`. A resumed run may change coefficients, and the fields
marked ↻. Of those, a model, data or a template may move, but its content must stay the same.
[Configuration](../configuration.md) shows how to set them, and
[Limits](limits.md) has the largest sizes."""


def page():
    shared = _table("Every run", "Every config has these too.", dataclasses.fields(RunSettings))
    return "\n\n".join([_INTRODUCTION, *map(_section, CLASSES), shared]) + "\n"


def _section(name):
    kind = CLASSES[name]
    shared = dataclasses.fields(RunSettings)
    fields = [x for x in dataclasses.fields(kind) if x not in shared and x.name[0] != "_"]
    # Required fields come first, and then a class's own before those that it inherits.
    bases = [inspect.get_annotations(base) for base in kind.__mro__]
    fields.sort(key=lambda field: [field.name in base for base in bases].index(True))
    fields.sort(key=lambda field: default_of(field) is not dataclasses.MISSING)
    summary = inspect.getdoc(kind).partition("\n\n")[0]
    if issubclass(kind, RunSettings):
        summary += "\nIt also has [the fields of every run](#every-run)."
    return _table(name, summary, fields)


def _table(title, summary, fields):
    rows = "\n".join(_row(field) for field in fields if field.init)
    return f"## {title}\n\n{summary}\n\n| Field | Default | Meaning |\n|---|---|---|\n{rows}"


def _row(field):
    default = default_of(field)
    shown = "required" if default is dataclasses.MISSING else f"`{_shown(default)}`"
    mark = " ↻" * field.metadata["free_on_resume"]
    return f"| `{field.name}`{mark} | {shown} | {field.metadata['help']} |"


def _shown(value):
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}({value.hidden})"
    return getattr(value, "__name__", None) or repr(value).replace("'", '"')


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
