"""Turns an `RLHFConfig` into the task that the runner runs."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxppo._backends import transformer_tuning
from jaxppo._config.fields import refuse_unused
from jaxppo._config.ppo_settings import check_split, make_learner, ppo_plan
from jaxppo._devices import programs, sharding
from jaxppo.lm.conversations import ConversationEnv
from jaxppo.lm.data import (
    Prompts,
    TokenizationSettings,
    Tokenizer,
    end_of_turn_tokens,
    stream_indices,
)
from jaxppo.lm.models import Architecture, LanguagePolicy, Params, Sampler, TopKTopP, packing
from jaxppo.lm.rewards import RewardModel, Scorer, critic_architecture, load_critic
from jaxppo.lm.stages import footprint, health, mixing, stored
from jaxppo.lm.stages.agent import LanguageAgent, RunOrigin
from jaxppo.lm.stages.collector import RLHFCollector, for_sampling
from jaxppo.lm.stages.overview import overview
from jaxppo.lm.stages.prompt_checks import PromptStats, check_prompts, warn_of_unread_arguments
from jaxppo.lm.stages.report import pass_rate_metrics
from jaxppo.lm.stages.rollouts import evaluation_seed, sample_and_score
from jaxppo.lm.stages.sampling import make_conversation_env, rows_of
from jaxppo.lm.stages.settings import (
    RLHFSettings,
    learner_fields,
    may_read_reference,
    reward_parts_of,
)
from jaxppo.lm.stages.shaping import RewardShaping
from jaxppo.lm.stages.start import StageStart
from jaxppo.task import Evaluator, Reporting, Task, Weights
from jaxppo.types import Metrics, Tree, Variables

_ADAM_EPSILON = 1e-8  # Control's 1e-5 would shorten a language model's steps.
_SHOWN = ("eval/return", "eval/kl", "eval/length", "eval/passing")


def build_task(given: RLHFSettings, resumed: Mapping[str, Any] | None) -> Task[LanguageAgent]:
    """Does the quick checks first. The policy's weights are read only when the run starts.

    `resumed` is what the run has stored, if it began earlier.
    """
    start = StageStart(given, resumed)
    mesh, tokenization = start.mesh, start.tokenization
    sharding.check_rows("generation_batch_size", given.generation_batch_size or 0, mesh)
    check_split(given, given.batch_size, "completions (batch_size)", mesh.size)
    prompts, held_out = _read_prompts(given, tokenization)
    policy, tokenizer = start.language_model()
    config = _with_pinned_rewards(given, start)
    sampler = _sampler(config, start, policy, tokenizer)
    env, scorer = make_conversation_env(config, sampler), None
    if config.reward is not None:
        scorer = Scorer(config.reward, prompts.columns, sharding.local_mesh(mesh), tokenization)
    eval_scorer = (
        scorer.for_columns(held_out.columns, "eval_prompts") if scorer and held_out else None
    )
    stats = _check_prompts(config, sampler, scorer, env, prompts, held_out)
    sampler = _sized(config, sampler, stats[0].length, mesh.size)
    collector, evaluate = _collector(config, sampler, scorer, env, prompts, stats[0], mesh), None
    if held_out:
        rows = held_out.take(stats[1].kept)
        evaluate = functools.partial(_evaluate, config, sampler, eval_scorer, collector, rows)
    epsilon = resumed["adam_epsilon"] if resumed else _ADAM_EPSILON

    def agent(record: Mapping[str, Any], actor: Params, base: Params | None) -> LanguageAgent:
        origin = RunOrigin(record["digests"], config.prompt_column, record.get("turns"))
        return LanguageAgent(sampler, origin, actor, base)

    hooks = start.hooks(
        lambda: stored.record(config, start, collector) | {"adam_epsilon": epsilon},
        agent,
        pinned=("stop_tokens", "adam_epsilon"),
        reward_models=collector.reward_models,
        reporting=Reporting(
            overview(config, collector, *stats),
            plan=lambda task: f"at most {ppo_plan(task)}",
            progress={"return": "episode/return", "length": "episode/length", "KL": "episode/kl"},
            checks=health.checks,
        ),
        evaluator=Evaluator(evaluate, shown=_SHOWN),
        footprint=footprint.of(config, collector, *stats),
    )
    fields = learner_fields(config) | {"adam_epsilon": epsilon}
    return Task(
        config=given,
        learner=make_learner(config, sampler.policy, config.iterations, mesh.size, **fields),
        collector=collector,
        mesh=mesh,
        rows=config.batch_size,
        iterations=config.iterations,
        steps_per_iteration=(1 + config.redraws) * config.batch_size * config.max_new_tokens,
        hooks=hooks,
    )


def _read_prompts(
    config: RLHFSettings, tokenization: TokenizationSettings
) -> tuple[Prompts, Prompts | None]:
    rules: dict[str, Any] = {"legacy": tokenization.legacy, "edition": tokenization.edition}
    rules["in_turns"] = bool(config.env or config.tools)
    given_prompts, column = 1 if config.prompts is None else config.prompts, config.prompt_column
    prompts, held_out = rows_of(config, given_prompts, column, **rules), None
    if config.eval_prompts is not None:
        held_out = rows_of(config, config.eval_prompts, column, "eval_prompts", **rules)
        held_out.check_repeats("eval_samples", config.eval_samples)
    return prompts, held_out


def _with_pinned_rewards(config: RLHFSettings, start: StageStart) -> RLHFSettings:
    def pinned(role: str, reward: Any) -> Any:
        if not isinstance(reward, RewardModel):
            return reward
        return reward.replace(revision=start.pin(role, reward.model, reward.revision))

    parts = {
        name: dataclasses.replace(part, reward=pinned(f"reward.{name}", part.reward))
        for name, part in reward_parts_of(config).items()
    }
    return config.replace(reward=parts or None, critic=pinned("critic", config.critic))


def _sampler(
    config: RLHFSettings, start: StageStart, policy: LanguagePolicy, tokenizer: Tokenizer
) -> Sampler:
    critic = _critic(config, policy.model, tokenizer) if config.algorithm == "ppo" else {}
    policy = dataclasses.replace(policy, temperature=config.temperature, **critic)
    sampler = Sampler(
        policy=policy,
        tokenizer=tokenizer,
        max_prompt_tokens=_prompt_limit(config, policy, start.resumed),
        max_new_tokens=config.max_new_tokens,
        stop_tokens=_stop_tokens(config, tokenizer, start.resumed),
        batch_size=config.generation_batch_size or config.batch_size,
        mesh=start.mesh,
    ).stopping_at(config.stop_strings)
    if not sampler.can_stop:
        refuse_unused(
            config, "no token stops a completion", "unfinished_penalty", "drop_unfinished"
        )
    return sampler


def _check_prompts(
    config: RLHFSettings,
    sampler: Sampler,
    scorer: Scorer | None,
    env: ConversationEnv | None,
    prompts: Prompts,
    held_out: Prompts | None,
) -> list[PromptStats]:
    """Encodes only the prompts that the run will draw, so that a short run starts quickly."""
    reward_models = list(scorer.models.values()) if scorer else []
    tokenizers = [sampler.tokenizer, *(loaded.tokenizer for loaded in reward_models)]
    warn_of_unread_arguments(tokenizers, list(filter(None, [prompts, held_out])), bool(env))
    draws = config.iterations * (1 + config.redraws) * config.batch_size // config.group_size
    order = stream_indices(config.seed, 0, len(prompts), len(prompts))
    stats = [check_prompts(sampler, reward_models, env, prompts, order, draws, "prompts")]
    if held_out:
        order = np.arange(len(held_out))
        stats.append(
            check_prompts(sampler, reward_models, env, held_out, order, None, "eval_prompts")
        )
    for loaded in reward_models:
        # Its own tokenizer is taken to be about as terse as the policy's.
        loaded.expect(config.batch_size, max(x.length for x in stats) + config.max_new_tokens)
    return stats


def _sized(config: RLHFSettings, sampler: Sampler, prompt_tokens: int, devices: int) -> Sampler:
    """Gives the policy micro-batches that suit prompts of this length."""
    rows, own = config.batch_size // (config.minibatches * devices), config.max_new_tokens
    most = packing.token_budget(config.micro_batch_tokens, sampler.policy.model)
    length = prompt_tokens + own - 1
    if config.micro_batches > 1:  # No more than one of them would have with all its padding.
        budget = min(rows // config.micro_batches * length, most)
    else:
        # Shuffling breaks groups up, unless a device's whole rollout is one minibatch.
        groups = -(-rows // config.group_size) if config.minibatches == 1 else rows
        total = groups * (prompt_tokens - 1) + rows * own
        budget = transformer_tuning.even_budget(most, [total], length)
    shortest = 0 if sampler.can_stop else own
    policy = dataclasses.replace(sampler.policy, budget=budget, shortest=shortest)
    return dataclasses.replace(sampler, policy=policy)


def _collector(
    config: RLHFSettings,
    sampler: Sampler,
    scorer: Scorer | None,
    env: ConversationEnv | None,
    prompts: Prompts,
    stats: PromptStats,
    mesh: Mesh,
) -> RLHFCollector:
    mixed, gradient_steps = None, config.epochs * config.minibatches
    if config.supervised_data is not None:
        room = sampler.max_prompt_tokens + config.max_new_tokens
        mixed = mixing.load(config.supervised_data, sampler.tokenizer, room)
    return RLHFCollector(
        sampler=dataclasses.replace(
            sampler,
            group_size=config.group_size,
            prompt_columns=stats.length,
            rescores=gradient_steps > 1 or bool(config.methods),
        ),
        scorer=scorer,
        shaping=_shaping(config),
        prompts=prompts,
        left_out=stats.left_out,
        prompts_per_batch=config.batch_size // config.group_size,
        group_size=config.group_size,
        seed=config.seed,
        mesh=mesh,
        iterations=config.iterations,
        always_reference=may_read_reference(config),
        supervised=mixed,
        env=env,
        redraws=config.redraws,
        saves_completions=config.save_completions,
        gradient_steps=gradient_steps,
    )


def _evaluate(
    config: RLHFSettings,
    sampler: Sampler,
    scorer: Scorer | None,
    collector: RLHFCollector,
    held_out: Prompts,
    weights: Weights,
    frozen: Tree,
) -> Metrics:
    make_key = programs.Shared(jax.random.key, out_shardings=sharding.replicated(collector.mesh))
    key = make_key(np.uint32(evaluation_seed(config.seed)))
    policy, logit_filter = sampler.policy, TopKTopP(config.eval_top_k, config.eval_top_p)
    if config.eval_temperature is not None:
        policy = dataclasses.replace(policy, temperature=config.eval_temperature)
    sampler = dataclasses.replace(
        sampler, policy=policy, group_size=config.eval_samples, logit_filter=logit_filter
    )
    variables = for_sampling(Variables(weights.params, frozen=frozen))
    rows = held_out.repeat(config.eval_samples)
    scored = sample_and_score(
        sampler, scorer, variables, rows, key, env=collector.env, progress=collector.progress
    )
    return scored.metrics("eval", config.save_completions) | pass_rate_metrics(scored.report)


def _critic(config: RLHFSettings, model: Architecture, tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the policy's fields for its critic."""
    if isinstance(config.critic, RewardModel):
        load = functools.partial(load_critic, config.critic, tokenization=tokenizer.tokenization)
        return {"critic": critic_architecture(config.critic, tokenizer, model), "load_critic": load}
    trunk = dataclasses.replace(model, head="none", tied_head=False)
    return {"critic": trunk if config.critic == "separate" else "shared"}


def _stop_tokens(
    config: RLHFSettings, tokenizer: Tokenizer, resumed: Mapping[str, Any]
) -> tuple[int, ...]:
    now = tokenizer.stop_tokens(config.stop_tokens, own=not config.ignore_eos)
    if tokenizer.tokenization.edition > 1 and not config.ignore_eos:
        now = tuple(sorted({*now, *end_of_turn_tokens(tokenizer)}))
    kept = tuple(resumed["stop_tokens"]) if resumed else now
    if kept != now:
        message = f"The run keeps the stop tokens {kept} that it began with; a new one gets {now}."
        warnings.warn(message, stacklevel=2)
    return kept


def _prompt_limit(config: RLHFSettings, policy: LanguagePolicy, resumed: Mapping[str, Any]) -> int:
    models = [m for m in (policy.model, policy.critic) if isinstance(m, Architecture)]
    positions = min(model.max_length for model in models)
    room = positions - config.max_new_tokens
    if room < (config.max_prompt_tokens or 1):
        raise ValueError(
            f"max_new_tokens is {config.max_new_tokens} and max_prompt_tokens is "
            f"{config.max_prompt_tokens}, but the model has {positions} positions for prompt and "
            "completion together. Lower one of them."
        )
    return config.max_prompt_tokens or min(room, resumed.get("max_prompt_tokens", room))


def _shaping(config: RLHFSettings) -> RewardShaping:
    own: dict[str, Any] = {
        "kl_coef": 0.0 if callable(config.kl_coef) else config.kl_coef,
        "kl_in_reward": config.algorithm != "grpo",
        "kl_estimator": config.kl_estimator or "k1",
    }
    names = {field.name for field in dataclasses.fields(RewardShaping)} - own.keys()
    return RewardShaping(**own, **{name: getattr(config, name) for name in names})
