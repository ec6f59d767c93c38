"""Rebuilds the agent of any stage from its `run.json`, or evaluates a supervised run."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxppo._devices import sharding
from jaxppo._devices.entry_point import entry_point
from jaxppo._utils.messages import printable
from jaxppo.lm.data import TokenizationSettings, Tokenizer
from jaxppo.lm.hub import model_files
from jaxppo.lm.models import LanguagePolicy, LoRA, Params, digests, load_params, resolve_dtype
from jaxppo.lm.stages.agent import LanguageAgent, RunOrigin, recorded_agent
from jaxppo.lm.stages.configs import STAGES
from jaxppo.lm.stages.reward_agent import RewardAgent, trainable_reward_model
from jaxppo.lm.stages.start import open_language_model, stored_commit
from jaxppo.task import Weights
from jaxppo.types import Metrics, Tree

_EVALUATION_FIELDS = ("columns", "max_length", "batch_size", "micro_batch_tokens", "margin", "beta")


@entry_point()
def load_agent(
    run: Mapping[str, Any], read: Callable[..., Any], model: model_files.Source | None = None
) -> LanguageAgent | RewardAgent:
    """Rebuilds a run's agent. `read` gives the weights, given their shapes."""
    record = run["config"] | run["agent"]
    source, tokenization = _starting_model(record, model), TokenizationSettings.from_record(record)
    opened = source, tokenization, run["agent"].get("chat_template"), _stored_lora(record)
    dtype = _loaded_dtype(run)
    if record["kind"] == "reward":
        loaded, scoring = trainable_reward_model(
            *opened, max_length=record["max_length"], dtype=dtype
        )
        weights = _weights(scoring, loaded.tokenizer, record, read)
        return RewardAgent(loaded, scoring, record, *weights, copy=False)
    policy, tokenizer = open_language_model(*opened, record, compute_dtype=dtype)
    weights = _weights(policy, tokenizer, record, read)
    return recorded_agent(policy, tokenizer, record, *weights, copy=False)


def score_run(run: Mapping[str, Any], data: Any, params: Tree | None, model: str | None) -> Metrics:
    """Evaluates a supervised run on `data`, or with no `params` the model that it began with."""
    config, stored = run["config"], run["agent"]
    kind, source = STAGES[stored["kind"]], _starting_model(stored, model)
    fields = {name: config[name] for name in _EVALUATION_FIELDS if name in config}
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
        lora=_stored_lora(config),
        devices=1,
        **{name: x for name, x in fields.items() if name not in code},
    )
    kept = {name: stored[name] for name in ("reading", "trained_tokens")}
    with stage._open(kept | {"dtype": _loaded_dtype(run)}) as task:
        variables = task.new_variables(jax.random.key(0))
        params = variables.params if params is None else params
        placed = jax.device_put(params, sharding.replicated(task.mesh))
        return task.hooks.evaluator.evaluate(Weights(placed, None, None), variables.frozen)  # type: ignore[arg-type]


def _starting_model(
    stored: Mapping[str, Any], moved: model_files.Source | None
) -> model_files.Snapshot:
    name = moved or stored["model"]
    try:
        revision = stored_commit(stored, "model", name, None)
        source = TokenizationSettings.from_record(stored).open(name, revision)
        model_files.require_file(source.root, "config.json")
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error} A run needs the model that it started from; if that has moved, name its new "
            "place with load(..., model=...) or --model."
        ) from None
    return source


def _stored_lora(config: Mapping[str, Any]) -> LoRA | None:
    return config["lora"] and LoRA(**{k: v for k, v in config["lora"].items() if k != "type"})


def _weights(
    policy: LanguagePolicy,
    tokenizer: Tokenizer,
    record: Mapping[str, Any],
    read: Callable[..., Any],
) -> tuple[Params, Params | None]:
    """Reads the trained weights, and any base that they adapt."""
    source, base = policy.source, None
    if policy.lora:
        RunOrigin(record["digests"]).check(source)
        base = load_params(source, policy.model, dtype=policy.model.frozen_dtype)
    known = record["digests"].get("model's tokenizer")
    if known and known != digests.of_tokenizer(tokenizer):
        warnings.warn(
            f"The tokenizer or chat template of '{printable(source)}' has changed since the run "
            "began, so the agent may read other tokens. Name the original with "
            "load(..., model=...) or --model.",
            stacklevel=2,
        )
    shapes = policy.shapes().params
    return read({"params": shapes}, ("params.critic", "return_moments"))["params"]["actor"], base


def _loaded_dtype(run: Mapping[str, Any]) -> Any:
    """Chooses the type to load in. An "auto" run from a GPU gets float32 on a CPU."""
    on_cpu = resolve_dtype(run["config"]["dtype"]) == "float32"
    return "float32" if on_cpu else run["agent"]["dtype"]
