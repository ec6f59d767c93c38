"""`jaxppo train`."""

import contextlib
from pathlib import Path

import jax

import jaxppo
from jaxppo._configs import Settings
from jaxppo.cli._flags import parse, subject
from jaxppo.cli._sources import PRESETS, find_config


def run(arguments: list[str]) -> None:
    description = (
        f"Trains from a TOML file or a preset: {', '.join(PRESETS)}. With --dry-run, it only "
        "prints the plan and the memory that each device would need."
    )
    rest = [argument for argument in arguments if argument not in ("--dry-run", "--dry_run")]
    source, flags = subject(rest, f"a TOML file or a preset ({', '.join(PRESETS)})")
    program = f"jaxppo train {source or 'PRESET|FILE.toml'}"
    config = parse(find_config(source or "cartpole"), flags, program, description)
    first = _first_stage(config)
    if rest == arguments:
        if first:
            jaxppo.train(first.replace(quiet=config.quiet))
        jaxppo.train(config)
        return
    if first and not Path(str(first.run_dir)).exists():
        print(f"first    the preset that makes {first.run_dir}, whose plan this is")
        config = first
    if config.devices:
        # Stand-ins, so that a laptop can plan for a cluster.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", config.devices)
            jax.config.update("jax_platforms", "cpu")
    jaxppo.dry_run(config)


def _first_stage(config: Settings) -> Settings | None:
    """The preset whose run another preset starts from. Training it again only resumes it."""
    if "model" not in config._from_preset:
        return None
    first = jaxppo.presets.calculator_sft
    return first if getattr(config, "model", None) == first.run_dir else None
