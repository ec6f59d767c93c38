"""`jaxppo train`."""

import contextlib
from pathlib import Path

import jax

import jaxppo
from jaxppo._backends import backend
from jaxppo._config.fields import chosen_by_preset
from jaxppo._config.settings import Settings
from jaxppo._tools.from_dict import PRESETS
from jaxppo.cli._flags import parse, subject
from jaxppo.cli._sources import SOURCE, WANTED, find_config, with_auto_inputs
from jaxppo.envs import names_an_env

_DESCRIPTION = f"""Trains from a preset or a TOML file, or on an env with settings that suit it:

  jaxppo train MountainCar-v0 --total-steps 1e6 --run-dir runs/car
  jaxppo train my_env:make --env-kwargs.size 8 --workers auto --network GRU
  jaxppo train cartpole --dry-run      (only print the plan, and the memory that it needs)

The presets: {", ".join(PRESETS)}."""


def run(arguments: list[str]) -> None:
    rest = [argument for argument in arguments if argument not in ("--dry-run", "--dry_run")]
    source, flags = subject(rest, WANTED)
    program = f"jaxppo train {source or SOURCE}"
    with contextlib.ExitStack() as planning:
        is_plan_for_env = rest != arguments and names_an_env(source)
        if is_plan_for_env and (devices := with_auto_inputs(flags).devices):
            _simulate_devices(devices)  # Before finding the settings starts JAX.
            planning.enter_context(backend.as_accelerator())
        config = parse(find_config(source, flags), flags, program, _DESCRIPTION)
    first = _first_stage(config)
    if rest == arguments:
        if first:
            jaxppo.train(first.replace(quiet=config.quiet))
        jaxppo.train(config)
        return
    if first and not Path(str(first.run_dir)).exists():
        print(f"first    the preset that makes {first.run_dir}, whose plan this is")
        config = first
    _simulate_devices(config.devices)
    jaxppo.dry_run(config)


def _simulate_devices(devices: int | None) -> None:
    """Makes so many CPU devices, so that a laptop can plan for a cluster."""
    if devices:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", devices)
            jax.config.update("jax_platforms", "cpu")


def _first_stage(config: Settings) -> Settings | None:
    """Returns the preset whose run this config starts from. Training it again only resumes it."""
    if "model" not in chosen_by_preset(config):
        return None
    first = jaxppo.presets.calculator_sft
    return first if getattr(config, "model", None) == first.run_dir else None
