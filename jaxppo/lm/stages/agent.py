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
from jaxppo._utils.messages import printable_errors
from jaxppo.lm.conversations import TextEnv
from jaxppo.lm.data import Prompt, Prompts, bucket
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
    prompt_column: str | None
    turns: Mapping[str, Any] | None = None
    """The limits of its conversations, and the names of its env and tools."""

    def identity(self, trained: Params) -> Any:
        return {"model": self.digests, **dict(enumerate(jax.tree.leaves(trained)))}

    def check(self, source: model_files.Source) -> None:
        advice = "Name the original with load(..., model=...) or --model."
        digests.check_same_weights(self.digests, source, advice)

    def for_export(self, policy: LanguagePolicy, trained: Params, base: Params | None) -> Params:
        """Returns the weights to export, from the files' own, which a frozen copy may round."""
        if base and policy.model.frozen_dtype:
            self.check(policy.source)
            base = read_params(policy.source, policy.model, None)
        own = trained if policy.lora else base or trained  # A reference is its own base.
        return policy.actor(Variables({"actor": own}, frozen={"reference": base}))


class LanguageAgent:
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
        self._origin, policy = origin, dataclasses.replace(sampler.policy, critic=None)
        self._sampler = dataclasses.replace(sampler, policy=policy, mesh=None)
        # A copy, because training goes on to overwrite its own arrays; but not the base's.
        self._actor, self._base = for_one_process(actor, copy), for_one_process(base, False)

    def _compared_weights(self) -> Any:
        """What a resume compares, if a config holds this agent."""
        return self._origin.identity(self._actor)

    @property
    def params(self) -> dict[str, Params]:
        """The trained parameters, under `"actor"`: the whole model's, or the LoRA adapters."""
        return {"actor": self._actor}

    @functools.cached_property
    @printable_errors()
    def reference(self) -> "LanguageAgent":
        """The model that training started from, to compare with."""
        policy = self._sampler.policy
        if not self._base:
            self._origin.check(policy.source)
        base = self._base or load_params(
            policy.source, policy.model, dtype=policy.model.frozen_dtype
        )
        sampler = dataclasses.replace(self._sampler, policy=dataclasses.replace(policy, lora=None))
        return LanguageAgent(sampler, self._origin, base, base, copy=False)

    @printable_errors()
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
        single = is_one_prompt(prompts)
        if isinstance(prompts, list | tuple) and not prompts:
            return []
        given: Any = [prompts] if single else prompts
        rows = self._rows(turns, given, self._origin.prompt_column, keep_rows=True)
        sampler = self._sampler_for(sampling, rows, self._sampler.policy.model.max_length)
        variables = Variables(self.params, frozen={"reference": self._base})
        env = make_conversation_env(turns, sampler)
        samples, _ = sample(sampler, env, variables, rows, _key(sampling), scored=False)
        if truncated := samples.truncated.sum():
            limit = sampler.max_prompt_tokens
            warnings.warn(
                f"{truncated} of the prompts kept only their last {limit} tokens.", stacklevel=2
            )
        return samples.texts[0] if single else samples.texts

    @printable_errors()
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

    @printable_errors()
    def save_pretrained(
        self, folder: str | os.PathLike[str], dtype: Literal["float32", "bfloat16"] = "float32"
    ) -> Path:
        """Writes a folder that transformers opens, with LoRA merged, and returns its path."""
        policy, stops = self._sampler.policy, self._sampler.stop_tokens
        params = self._origin.for_export(policy, self._actor, self._base)
        tokenizer = self._sampler.tokenizer
        return save_pretrained(
            folder, tokenizer, policy.model, params, stop_tokens=stops, dtype=dtype
        )

    @printable_errors()
    def save_adapter(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the LoRA adapters alone, as a folder that PEFT opens, and returns its path."""
        sampler, policy = self._sampler, self._sampler.policy
        if policy.lora:
            self._origin.check(policy.source)
        return save_adapter(
            folder,
            sampler.tokenizer,
            policy.model,
            policy.lora,
            self._actor,
            stop_tokens=sampler.stop_tokens,
        )

    def _rows(self, turns: TurnSettings, given: Any, column: str | None, **options: Any) -> Prompts:
        """Loads prompts, by the rules of the run if that was trained on prompts."""
        if "prompts" in self._origin.digests:
            options["edition"] = self._sampler.tokenizer.tokenization.edition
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
        usual, policy = self._sampler, self._sampler.policy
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


def for_one_process(params: Any, copy: bool) -> Any:
    """Brings weights to this process. Split ones stay off a single device, which may be small."""
    leaves = jax.tree.leaves(params)
    if all(x.is_fully_replicated for x in leaves):
        params = sharding.local_copy(params)
    elif not all(x.is_fully_addressable for x in leaves):
        return sharding.to_host(params)
    return jax.block_until_ready(jax.device_put(params, may_alias=not copy))


def is_one_prompt(prompts: Any) -> bool:
    first = prompts[0] if isinstance(prompts, list | tuple) and prompts else None
    return isinstance(prompts, str | Mapping) or (
        isinstance(first, Mapping) and {"role", "content"} <= first.keys()
    )


def _key(sampling: Sampling) -> Array:
    return jax.random.key(secrets.randbits(31) if sampling.seed is None else sampling.seed)
