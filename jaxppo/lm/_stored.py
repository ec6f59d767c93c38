"""What an RLHF run stores as JSON, and how an agent is made from that."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jaxppo.lm import _hub
from jaxppo.lm._agent import LanguageAgent, Origin
from jaxppo.lm._architecture import Params, read_architecture
from jaxppo.lm._example_tasks import DATA
from jaxppo.lm._lora import LoRA, init_adapters
from jaxppo.lm._policy import LanguagePolicy
from jaxppo.lm._prompts import Prompts
from jaxppo.lm._reward_model import RewardModel
from jaxppo.lm._reward_tables import reward_to_table
from jaxppo.lm._rewards import reward_parts
from jaxppo.lm._sampler import Sampler
from jaxppo.lm._tokenizer import Tokenizer
from jaxppo.lm._weights import load_params, parameter_shapes

if TYPE_CHECKING:
    from jaxppo.lm._config import RLHFConfig


def record(config: "RLHFConfig", sampler: Sampler, prompts: Prompts) -> dict[str, Any]:
    judges = {f"reward.{name}": x.reward for name, x in reward_parts(config.reward).items()}
    models = {
        name: judge.model
        for name, judge in (judges | {"critic": config.critic}).items()
        if isinstance(judge, RewardModel)
    }
    digests = {name: _hub.digest(x) for name, x in (models | {"model": config.model}).items()}
    return {
        "kind": "rlhf",
        "model": sampler.policy.source,
        "stop_tokens": sampler.stop_tokens,
        "max_prompt_tokens": sampler.max_prompt_tokens,
        "reward": reward_to_table(config.reward),
        "eval_prompts": _file_name(config.eval_prompts),
        "digests": digests | {"prompts": prompts.fingerprint},
    }


def eval_prompts_file(stored: Mapping[str, Any]) -> str | None:
    return stored["eval_prompts"] and str(DATA / stored["eval_prompts"])


def _file_name(prompts: object) -> str | None:
    """Absolute, but for the presets' files, which are wherever jaxppo is installed."""
    if not isinstance(prompts, str):
        return None
    path = Path(prompts).expanduser().absolute()
    return path.name if path.parent == DATA else str(path)


def load_agent(
    run: Mapping[str, Any], restore: Callable[[Params], Params], model: _hub.Source | None = None
) -> LanguageAgent:
    """Rebuilds the agent of a `run.json`. `restore` reads the actor, given its shapes."""
    config, stored = run["config"], run["agent"]
    source = _hub.absolute(model or stored["model"])
    try:
        architecture = read_architecture(source, compute_dtype=config["dtype"])
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error} A run needs the model that it started from; if that has moved, name its new "
            "place with load(..., model=...) or --model."
        ) from None
    lora = config["lora"] and LoRA(**{k: v for k, v in config["lora"].items() if k != "type"})
    shapes, base = parameter_shapes(architecture), None
    origin = Origin(stored["digests"]["model"], config["prompt_column"])
    if lora:
        origin.check(source)
        new_adapters = functools.partial(init_adapters, lora, architecture)
        shapes = jax.eval_shape(new_adapters, jax.random.key(0))
        base = load_params(source, architecture)
    sampler = Sampler(
        policy=LanguagePolicy(
            model=architecture, temperature=config["temperature"], lora=lora, source=source
        ),
        tokenizer=Tokenizer(source, architecture.vocab_size),
        max_prompt_tokens=stored["max_prompt_tokens"],
        max_new_tokens=config["max_new_tokens"],
        stop_tokens=tuple(stored["stop_tokens"]),
        batch_size=config["generation_batch_size"] or config["batch_size"],
    )
    return LanguageAgent(sampler, origin, restore(shapes), base, copy=False)
