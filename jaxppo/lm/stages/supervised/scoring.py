"""Evaluates a stored supervised run on held-out data, for `jaxppo eval`."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax

from jaxppo._devices import sharding
from jaxppo.lm.stages.loading import starting_model, stored_lora
from jaxppo.lm.stages.model_settings import loaded_dtype
from jaxppo.lm.stages.supervised.configs import STAGES
from jaxppo.task import Weights
from jaxppo.types import Metrics, Tree

_KEPT = ("columns", "max_length", "batch_size", "micro_batch_tokens", "margin", "beta")


def score_run(run: Mapping[str, Any], data: Any, params: Tree | None, model: str | None) -> Metrics:
    """With no `params`, scores the model that the run began with."""
    config, stored = run["config"], run["agent"]
    kind, source = STAGES[stored["kind"]], starting_model(stored, model)
    fields = {name: config[name] for name in _KEPT if name in config}
    # Schedules and losses are code, of which only the name is stored.
    code = [name for name, x in fields.items() if name != "columns" and isinstance(x, dict)]
    if "loss" in config and config["loss"] != {"callable": kind.loss.__name__}:
        code.append("loss")
    if code:
        message = f"The run's {' and '.join(code)} is Python code, so the default is used here."
        warnings.warn(message, stacklevel=2)
    stage = kind(
        model=source.name,
        revision=source.revision,
        data=data,
        eval_data=data,
        chat_template=stored["chat_template"],
        chat_template_kwargs=stored["reading"]["chat_template_kwargs"],
        lora=stored_lora(config),
        devices=1,
        **{name: x for name, x in fields.items() if name not in code},
    )
    kept = {name: stored.get(name) for name in ("reading", "trained_tokens")}
    with stage._open(kept | {"dtype": loaded_dtype(config, stored)}) as task:
        variables = task.new_variables(jax.random.key(0))
        params = variables.params if params is None else params
        placed = jax.device_put(params, sharding.replicated(task.mesh))
        return task.support.evaluate(Weights(placed, None, None), variables.frozen)  # type: ignore[arg-type]
