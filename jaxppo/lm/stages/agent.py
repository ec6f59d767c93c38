"""A fine-tuned language model, for use outside training."""

import dataclasses
import functools
import os
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax

from jaxppo._devices import sharding
from jaxppo._devices.entry_point import entry_point
from jaxppo._utils.messages import printable_errors
from jaxppo.lm.conversations import TextEnv
from jaxppo.lm.data import Prompt, Prompts, Tokenizer, bucket
from jaxppo.lm.hub import model_files
from jaxppo.lm.models import (
    LanguagePolicy,
    Params,
    Sampler,
    TopKTopP,
    digests,
    load_params,
    read_params,
    save_adapter,
    save_pretrained,
)
from jaxppo.lm.rewards import Reward, Scorer
from jaxppo.lm.stages.prompt_checks import without_long_chats
from jaxppo.lm.stages.report import Report
from jaxppo.lm.stages.rollouts import sample, sample_and_score
from jaxppo.lm.stages.sampling import Sampling, TurnSettings, make_conversation_env, rows_of
from jaxppo.types import Array, Variables


class RunOrigin(NamedTuple):
    """What an agent keeps of its run, besides the sampler."""

    digests: Mapping[str, str]
    """Among them, those of the model that training started from."""
    prompt_column: str | None = None
    turns: Mapping[str, Any] | None = None
    """The limits of its conversations, and the names of its env and tools."""

    def check(self, source: model_files.Source) -> None:
        advice = "Name the original with load(..., model=...) or --model."
        digests.check_same_weights(self.digests, source, advice)


class TrainedModel:
    """A run's weights, and how to export them."""

    _export_options: Mapping[str, Any]

    def __init__(
        self,
        policy: LanguagePolicy,
        tokenizer: Tokenizer,
        origin: RunOrigin,
        trained: Params,
        base: Params | None,
        copy: bool,
    ) -> None:
        self._policy, self._tokenizer, self._origin = policy, tokenizer, origin
        # A copy, because training goes on to overwrite its own arrays; but not the base's.
        self._actor, self._base = _for_one_process(trained, copy), _for_one_process(base, False)

    def _compared_weights(self) -> Any:
        """What a resume compares, if a config holds this agent."""
        return {"model": self._origin.digests, **dict(enumerate(jax.tree.leaves(self._actor)))}

    @property
    def params(self) -> dict[str, Params]:
        """The trained parameters, under `"actor"`: the whole model's, or LoRA's and any head."""
        return {"actor": self._actor}

    @printable_errors()
    def save_pretrained(
        self, folder: str | os.PathLike[str], dtype: Literal["float32", "bfloat16"] = "float32"
    ) -> Path:
        """Writes a folder that transformers opens, with LoRA merged, and returns its path."""
        policy, base = self._policy, self._base
        if base and policy.model.frozen_dtype:  # A frozen copy may have rounded the files' weights.
            self._origin.check(policy.source)
            base = read_params(policy.source, policy.model, None)
        own = self._actor if policy.lora else base or self._actor  # A reference is its own base.
        params = policy.actor(Variables({"actor": own}, frozen={"reference": base}))
        inputs = self._tokenizer, policy.model, params
        return save_pretrained(folder, *inputs, dtype=dtype, **self._export_options)

    @printable_errors()
    def save_adapter(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the LoRA adapters and any head as a folder for PEFT, and returns its path."""
        policy = self._policy
        if not policy.lora:
            raise ValueError(
                "This model has no adapter: all its weights were trained. Export those."
            )
        self._origin.check(policy.source)
        inputs = self._tokenizer, policy.model, policy.lora, self._actor
        return save_adapter(folder, *inputs, **self._export_options)


class LanguageAgent(TrainedModel):
    """Completes prompts. It comes from `train` or `load`."""

    def __init__(
        self,
        sampler: Sampler,
        origin: RunOrigin,
        actor: Params,
        base: Params | None = None,
        *,
        copy: bool = True,
    ) -> None:
        policy = dataclasses.replace(sampler.policy, critic=None)
        super().__init__(policy, sampler.tokenizer, origin, actor, base, copy)
        self._sampler = dataclasses.replace(sampler, policy=policy, mesh=None)
        self._export_options = {"stop_tokens": sampler.stop_tokens}

    @functools.cached_property
    @printable_errors()
    def reference(self) -> "LanguageAgent":
        """The model that training started from, to compare with."""
        policy = self._policy
        if not self._base:
            self._origin.check(policy.source)
        base = self._base or load_params(
            policy.source, policy.model, dtype=policy.model.frozen_dtype
        )
        sampler = dataclasses.replace(self._sampler, policy=dataclasses.replace(policy, lora=None))
        return LanguageAgent(sampler, self._origin, base, base, copy=False)

    @entry_point()
    def generate(
        self,
        prompts: Prompt | Mapping[str, Any] | Sequence[Any],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        *,
        seed: int | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_strings: str | Sequence[str] | None = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        max_turns: int | None = None,
        tool_timeout: float | None = None,
    ) -> Any:
        """Returns a completion for each prompt, without the prompt. One prompt gives one text.

        Args:
            prompts: texts, chats or rows, as in training. A text that is longer than the model's
                room keeps its end, with a warning, and such a chat is refused.
            max_new_tokens: by default, as in training.
            temperature: 0 is greedy. By default, as in training.
            seed: makes the sample repeatable.
            top_k, top_p: sample from so many of the likeliest tokens, and from the fewest of those
                that hold this share.
            stop_strings: by default, as in training.
            tools: functions that the model may call. The text is then its last reply.
            max_turns, tool_timeout: by default, as in training.
        """
        sampling = Sampling(max_new_tokens, temperature, seed, 1, top_k, top_p, stop_strings)  # type: ignore[arg-type]
        turns = self._turns(tools=tools, max_turns=max_turns, tool_timeout=tool_timeout)
        single = _is_one_prompt(prompts)
        if isinstance(prompts, list | tuple) and not prompts:
            return []
        given: Any = [prompts] if single else prompts
        rows = self._rows(turns, given, self._origin.prompt_column, keep_rows=True)
        sampler = self._sampler_for(sampling, rows, self._policy.model.max_length)
        variables = Variables(self.params, frozen={"reference": self._base})
        env = make_conversation_env(turns, sampler)
        samples, _ = sample(sampler, env, variables, rows, _key(sampling), scored=False)
        if truncated := samples.truncated.sum():
            limit = sampler.max_prompt_tokens
            warnings.warn(
                f"{truncated} of the prompts kept only their last {limit} tokens.", stacklevel=2
            )
        return samples.texts[0] if single else samples.texts

    @entry_point()
    def evaluate(
        self,
        prompts: str | os.PathLike[str] | Sequence[Any] | int,
        reward: Reward | None = None,
        *,
        samples: int = 1,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = 0,
        prompt_column: str | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_strings: str | Sequence[str] | None = None,
        env: Callable[[], TextEnv] | None = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        max_turns: int | None = None,
        tool_timeout: float | None = None,
    ) -> Report:
        """Completes each prompt `samples` times, and measures reward, KL and length.

        `prompts`, `reward`, `env` and `tools` take the forms that `RLHFConfig` takes, so a string
        is a file, and a number so many of an env's own beginnings. The rest is as for `generate`.
        """
        sampling = Sampling(max_new_tokens, temperature, seed, samples, top_k, top_p, stop_strings)  # type: ignore[arg-type]
        turns = self._turns(env=env, tools=tools, max_turns=max_turns, tool_timeout=tool_timeout)
        column = prompt_column or self._origin.prompt_column
        rows = self._rows(turns, prompts, column)
        rows.check_repeats("samples", sampling.samples)
        limit = self._sampler.max_prompt_tokens
        sampler = self._sampler_for(sampling, rows.repeat(sampling.samples), limit)
        tokenization = sampler.tokenizer.tokenization
        scorer = None if reward is None else Scorer(reward, rows.columns, tokenization=tokenization)
        variables = Variables(self.params, frozen={"reference": self._base or self.reference._base})
        conversation_env, key = make_conversation_env(turns, sampler), _key(sampling)
        rows = without_long_chats(sampler, conversation_env, rows).repeat(sampling.samples)
        return sample_and_score(sampler, scorer, variables, rows, key, env=conversation_env).report

    def _rows(self, turns: TurnSettings, given: Any, column: str | None, **options: Any) -> Prompts:
        """Loads prompts, by the rules of the run if that was trained on prompts."""
        if "prompts" in self._origin.digests:
            options["edition"] = self._tokenizer.tokenization.edition
        return rows_of(turns, given, column, in_turns=bool(turns.env or turns.tools), **options)

    def _turns(self, **given: Any) -> TurnSettings:
        """Joins the given settings with the run's. It stored no code, so no env and no tools."""
        own = self._origin.turns or {}
        for name in ("env", "tools"):
            if own.get(name) and given.get(name, ()) is None:
                warnings.warn(
                    f"The model was trained with {name}={own[name]}, and gets none now. Pass "
                    f"{name}=..." + ", or tools=[] to mean it." * (name == "tools"),
                    stacklevel=3,
                )
        limits = {name: own[name] for name in ("max_turns", "tool_timeout") if name in own}
        return TurnSettings(**limits | {name: x for name, x in given.items() if x is not None})

    def _sampler_for(self, sampling: Sampling, rows: Prompts, max_prompt_tokens: int) -> Sampler:
        usual, policy = self._sampler, self._policy
        new_tokens = sampling.max_new_tokens or usual.max_new_tokens
        if new_tokens >= policy.model.max_length:
            raise ValueError(
                f"max_new_tokens is {new_tokens}, but the model has {policy.model.max_length} "
                "positions for prompt and completion together."
            )
        if sampling.temperature is not None:
            policy = dataclasses.replace(policy, temperature=sampling.temperature)
        if sampling.stop_strings is not None:
            usual = usual.stopping_at(sampling.stop_strings)
        return dataclasses.replace(
            usual,
            logit_filter=TopKTopP(sampling.top_k, sampling.top_p),
            policy=policy,
            max_new_tokens=new_tokens,
            group_size=sampling.samples,
            max_prompt_tokens=min(max_prompt_tokens, policy.model.max_length - new_tokens),
            batch_size=min(usual.batch_size, 1 if len(rows) == 1 else bucket(len(rows))),
        )


def recorded_agent(
    policy: LanguagePolicy,
    tokenizer: Tokenizer,
    record: Mapping[str, Any],
    *weights: Any,
    copy: bool = True,
) -> LanguageAgent:
    """Makes an agent that samples as a run's record says."""
    sampling = record.get("sampling", record)  # RLHF has them among its fields.
    sampler = Sampler(
        policy=dataclasses.replace(policy, temperature=sampling["temperature"]),
        tokenizer=tokenizer,
        max_prompt_tokens=record["max_prompt_tokens"],
        max_new_tokens=sampling["max_new_tokens"],
        stop_tokens=tuple(record["stop_tokens"]),
        batch_size=sampling.get("generation_batch_size") or sampling["batch_size"],
    ).stopping_at(sampling.get("stop_strings", ()))
    origin = RunOrigin(record["digests"], record.get("prompt_column"), record.get("turns"))
    return LanguageAgent(sampler, origin, *weights, copy=copy)


def _for_one_process(params: Any, copy: bool) -> Any:
    """Brings weights to this process. Split ones stay off a single device, which may be small."""
    leaves = jax.tree.leaves(params)
    if all(x.is_fully_replicated for x in leaves):
        params = sharding.local_copy(params)
    elif not all(x.is_fully_addressable for x in leaves):
        return sharding.to_host(params)
    return jax.block_until_ready(jax.device_put(params, may_alias=not copy))


def _is_one_prompt(prompts: Any) -> bool:
    first = prompts[0] if isinstance(prompts, list | tuple) and prompts else None
    return isinstance(prompts, str | Mapping) or (
        isinstance(first, Mapping) and {"role", "content"} <= first.keys()
    )


def _key(sampling: Sampling) -> Array:
    return jax.random.key(secrets.randbits(31) if sampling.seed is None else sampling.seed)
