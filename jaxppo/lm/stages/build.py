"""Turns an `RLHFConfig` into the task that the runner runs."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxppo._backends import compiler, transformer_tuning
from jaxppo._config.fields import refuse_unused
from jaxppo._config.ppo_settings import check_split, make_learner, ppo_plan
from jaxppo._devices import programs, sharding
from jaxppo.lm.conversations import ConversationEnv
from jaxppo.lm.data import (
    Prompts,
    TokenizationSettings,
    Tokenizer,
    end_of_turn_tokens,
    refuse_quoted_flags,
    stream_indices,
)
from jaxppo.lm.models import (
    Architecture,
    LanguagePolicy,
    Sampler,
    TopKTopP,
    blank_params,
    by_layer,
    load_params,
    packing,
    read_architecture,
)
from jaxppo.lm.rewards import RewardModel, Scorer, critic_architecture, load_critic
from jaxppo.lm.stages import footprint, health, mixing, pass_memory
from jaxppo.lm.stages import stored as _stored
from jaxppo.lm.stages.agent import LanguageAgent, RunOrigin
from jaxppo.lm.stages.collector import RLHFCollector, for_sampling
from jaxppo.lm.stages.commits import Commits, PinnedRevisions
from jaxppo.lm.stages.model_settings import adam_epsilon_for, dtype_for, tokenization_for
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
from jaxppo.lm.stages.trained_tokens import TRANSFER, with_trained_tokens
from jaxppo.task import (
    Compilation,
    Evaluator,
    Footprint,
    Reporting,
    Shapes,
    Storage,
    Task,
    TaskHooks,
    Weights,
)
from jaxppo.types import Array, Metrics, Tree, Variables


class _Data(NamedTuple):
    """A run's prompts, and what encoding them has shown."""

    prompts: Prompts
    held_out: Prompts | None
    stats: list[PromptStats]
    """Of `prompts`, and of `held_out` if there are any."""
    jobs: list[footprint.Job]
    """A rollout's sizes, and an evaluation's."""


def build_task(
    config: RLHFSettings, resumed: Mapping[str, Any] | None = None
) -> Task[LanguageAgent]:
    """Does the quick checks first. The policy's weights are read only when the run starts.

    `resumed` is what the run has stored, if it began earlier.
    """
    given, mesh, tokenization = config, _checked_mesh(config), tokenization_for(config, resumed)
    refuse_quoted_flags({} if resumed else config.chat_template_kwargs)
    prompts, held_out = _read_prompts(config, tokenization)
    config, commits = _pin(config, (resumed or {}).get("commits", {}))
    sampler = _sampler(config, tokenization, mesh, resumed)
    env, scorer = make_conversation_env(config, sampler), None
    if config.reward is not None:
        scorer = Scorer(config.reward, prompts.columns, sharding.local_mesh(mesh), tokenization)
    eval_scorer = scorer and held_out and scorer.for_columns(held_out.columns, "eval_prompts")
    data = _checked_data(config, sampler, scorer, env, prompts, held_out)
    sampler = _sized(config, sampler, data.stats[0].length, mesh.size)
    collector = _collector(config, sampler, scorer, env, data, mesh)
    epsilon, model = adam_epsilon_for(resumed), sampler.policy.model
    kept = {"adam_epsilon": epsilon, "trained_tokens": model.trained_tokens or None}
    record = functools.cache(
        lambda: (
            _stored.record(config, sampler, scorer, prompts, collector.supervised, commits) | kept
        )
    )
    pinned = (
        () if resumed else ("commits", "dtype", "stop_tokens", *kept, *tokenization.to_record())
    )
    evaluate = data.held_out and functools.partial(
        _evaluate, config, sampler, eval_scorer or None, collector, data.held_out
    )
    own_optimizer = {"optimizer": by_layer(config.optimizer)} if config.optimizer else {}
    return Task(
        config=given,
        learner=make_learner(
            config,
            sampler.policy,
            config.iterations,
            mesh.size,
            adam_epsilon=epsilon,
            micro_batches=1,  # The policy's budget has taken them in.
            **own_optimizer,
            **learner_fields(config),
        ),
        collector=collector,
        mesh=mesh,
        rows=config.batch_size,
        iterations=config.iterations,
        steps_per_iteration=(1 + config.redraws) * config.batch_size * config.max_new_tokens,
        hooks=_hooks(
            config, sampler, collector, data, Storage(record, TRANSFER, pinned), evaluate or None
        ),
    )


def _checked_mesh(config: RLHFSettings) -> Mesh:
    mesh = sharding.make_mesh(config.devices, config.model_shards)
    sharding.check_rows("batch_size", config.batch_size, mesh)
    sharding.check_rows(
        "generation_batch_size", config.generation_batch_size or config.batch_size, mesh
    )
    check_split(config, config.batch_size, "completions (batch_size)", mesh.size)
    return mesh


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


def _sampler(
    config: RLHFSettings,
    tokenization: TokenizationSettings,
    mesh: Mesh,
    resumed: Mapping[str, Any] | None,
) -> Sampler:
    source = tokenization.open(config.model, config.revision)
    model = read_architecture(source, compute_dtype=dtype_for(config, resumed), remat=config.remat)
    tokenizer = Tokenizer(source, model.vocab_size, tokenization)
    model = with_trained_tokens(model, config.lora, tokenizer, resumed)
    policy = _policy(config, model, tokenizer)
    sampler = Sampler(
        policy=policy,
        tokenizer=tokenizer,
        max_prompt_tokens=_prompt_limit(config, policy, resumed),
        max_new_tokens=config.max_new_tokens,
        stop_tokens=_stop_tokens(config, tokenizer, resumed),
        batch_size=config.generation_batch_size or config.batch_size,
        mesh=mesh,
    ).stopping_at(config.stop_strings)
    if not sampler.can_stop:
        refuse_unused(
            config, "no token stops a completion", "unfinished_penalty", "drop_unfinished"
        )
    return sampler


def _checked_data(
    config: RLHFSettings,
    sampler: Sampler,
    scorer: Scorer | None,
    env: ConversationEnv | None,
    prompts: Prompts,
    held_out: Prompts | None,
) -> _Data:
    """Encodes only the prompts that the run will draw, so that a short run starts quickly."""
    reward_models = list(scorer.models.values()) if scorer else []
    tokenizers = [sampler.tokenizer, *(loaded.tokenizer for loaded in reward_models)]
    warn_of_unread_arguments(tokenizers, list(filter(None, [prompts, held_out])), bool(env))
    draws = config.iterations * (1 + config.redraws) * config.batch_size // config.group_size
    order = stream_indices(config.seed, 0, len(prompts), len(prompts))
    stats = [check_prompts(sampler, reward_models, env, prompts, order, draws, "prompts")]
    jobs = [footprint.Job(config.batch_size, config.group_size, stats[0].length)]
    if held_out:
        order = np.arange(len(held_out))
        stats.append(
            check_prompts(sampler, reward_models, env, held_out, order, None, "eval_prompts")
        )
        held_out, samples = held_out.take(stats[1].kept), config.eval_samples
        jobs.append(footprint.Job(len(held_out) * samples, samples, stats[1].length))
    for loaded in reward_models:
        # Its own tokenizer is taken to be about as terse as the policy's.
        loaded.expect(config.batch_size, max(x.length for x in stats) + config.max_new_tokens)
    return _Data(prompts, held_out, stats, jobs)


def _sized(config: RLHFSettings, sampler: Sampler, prompt_tokens: int, devices: int) -> Sampler:
    """Gives the policy micro-batches that suit prompts of this length."""
    policy = dataclasses.replace(
        sampler.policy,
        budget=_budget(config, sampler.policy.model, prompt_tokens, devices),
        shortest=0 if sampler.can_stop else config.max_new_tokens,
    )
    return dataclasses.replace(sampler, policy=policy)


def _collector(
    config: RLHFSettings,
    sampler: Sampler,
    scorer: Scorer | None,
    env: ConversationEnv | None,
    data: _Data,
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
            prompt_columns=data.stats[0].length,
            rescores=gradient_steps > 1 or bool(config.methods),
        ),
        scorer=scorer,
        shaping=_shaping(config),
        prompts=data.prompts,
        left_out=data.stats[0].left_out,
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


def _hooks(
    config: RLHFSettings,
    sampler: Sampler,
    collector: RLHFCollector,
    data: _Data,
    storage: Storage,
    evaluate: Callable[[Weights, Tree], Metrics] | None,
) -> TaskHooks[LanguageAgent]:
    base: dict[str, Tree] = {}  # What adapters sit on, once it has been read.

    def read_variables(_: LanguagePolicy, key: Array) -> Variables:
        for loaded in collector.reward_models:
            jax.block_until_ready(loaded.params)  # A faulty file should not wait for a rollout.
        variables = sampler.policy.init(key, functools.partial(load_params, mesh=collector.mesh))
        base.update(variables.frozen["reference"] if config.lora else {})
        return variables

    def make_agent(weights: Weights) -> LanguageAgent:
        stored = storage.record()
        origin = RunOrigin(stored["digests"], config.prompt_column, stored.get("turns"))
        return LanguageAgent(sampler, origin, weights.params["actor"], base or None)

    lines = overview(config, sampler, collector.env, *data.stats)
    return TaskHooks(
        reporting=Reporting(
            lines | mixing.overview(collector.supervised, sampler.tokenizer),
            plan=lambda task: f"at most {ppo_plan(task)}",
            progress={"return": "episode/return", "length": "episode/length", "KL": "episode/kl"},
            checks=health.checks,
        ),
        storage=storage,
        evaluator=Evaluator(
            evaluate, shown=("eval/return", "eval/kl", "eval/length", "eval/passing")
        ),
        compilation=Compilation(lambda *_: compiler.for_large_model()),
        footprint=Footprint(
            shapes=lambda _: _shapes(collector, data.jobs),
            needs=lambda _, shapes: footprint.needs(config, collector, data.jobs, shapes),
            traced=False,
            rollout_fields="batch_size",
            model="model",
            fewer_trained="train adapters with lora=lm.LoRA()",
            smaller_frozen=pass_memory.dtype_advice(sampler.policy),
            exact=True,
        ),
        make_agent=make_agent,
        read_variables=read_variables,
        any_seed=False,
        with_optimizer=by_layer,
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
    variables = for_sampling(Variables(weights.params, frozen=frozen))
    rows = held_out.repeat(config.eval_samples)
    scored = sample_and_score(
        *(_for_evaluation(config, sampler), scorer, variables, rows, key),
        env=collector.env,
        progress=collector.progress,
    )
    return scored.metrics("eval", config.save_completions) | pass_rate_metrics(scored.report)


def _for_evaluation(config: RLHFSettings, sampler: Sampler) -> Sampler:
    policy, logit_filter = sampler.policy, TopKTopP(config.eval_top_k, config.eval_top_p)
    if config.eval_temperature is not None:
        policy = dataclasses.replace(policy, temperature=config.eval_temperature)
    return dataclasses.replace(
        sampler, policy=policy, group_size=config.eval_samples, logit_filter=logit_filter
    )


def _pin(config: RLHFSettings, stored: Commits) -> tuple[RLHFSettings, Commits]:
    pins, parts = PinnedRevisions(stored), reward_parts_of(config)
    config = pins.pinned("model", config)
    for name, part in parts.items():
        if isinstance(part.reward, RewardModel):
            parts[name] = dataclasses.replace(
                part, reward=pins.pinned(f"reward.{name}", part.reward)
            )
    if isinstance(config.critic, RewardModel):
        config = config.replace(critic=pins.pinned("critic", config.critic))
    return config.replace(reward=parts or None), pins.commits


def _budget(config: RLHFSettings, model: Architecture, prompt_tokens: int, devices: int) -> int:
    """With `micro_batches`, no more tokens than one of them would have with all its padding."""
    rows, own = config.batch_size // (config.minibatches * devices), config.max_new_tokens
    length, most = prompt_tokens + own - 1, packing.token_budget(config.micro_batch_tokens, model)
    if config.micro_batches > 1:
        return min(rows // config.micro_batches * length, most)
    # Shuffling breaks groups up, unless a device's whole rollout is one minibatch.
    groups = -(-rows // config.group_size) if config.minibatches == 1 else rows
    return transformer_tuning.even_budget(most, [groups * (prompt_tokens - 1) + rows * own], length)


def _shapes(collector: RLHFCollector, jobs: list[footprint.Job]) -> Shapes:
    sampler, mesh = collector.sampler, collector.mesh
    reward_models = [loaded.shapes for loaded in collector.reward_models]
    others = {"reward models": sharding.bytes_per_device(reward_models, sharding.local_mesh(mesh))}
    variables = jax.eval_shape(lambda: sampler.policy.init(jax.random.key(0), blank_params))
    trajectory = collector.trajectory_shapes(jobs[0].prompt_tokens)
    return Shapes(variables, trajectory, others, footprint.cache_bytes(sampler, jobs))


def _policy(config: RLHFSettings, model: Architecture, tokenizer: Tokenizer) -> LanguagePolicy:
    policy = LanguagePolicy(
        model=model, temperature=config.temperature, lora=config.lora, source=tokenizer.source
    )
    if config.algorithm != "ppo":
        return policy
    if isinstance(config.critic, RewardModel):
        trunk = critic_architecture(config.critic, tokenizer, model)
        load = functools.partial(load_critic, config.critic, tokenization=tokenizer.tokenization)
        return dataclasses.replace(policy, critic=trunk, load_critic=load)
    trunk = dataclasses.replace(model, head="none", tied_head=False)
    return dataclasses.replace(policy, critic=trunk if config.critic == "separate" else "shared")


def _stop_tokens(
    config: RLHFSettings, tokenizer: Tokenizer, resumed: Mapping[str, Any] | None
) -> tuple[int, ...]:
    now = tokenizer.stop_tokens(config.stop_tokens, own=not config.ignore_eos)
    if tokenizer.tokenization.edition > 1 and not config.ignore_eos:
        now = tuple(sorted({*now, *end_of_turn_tokens(tokenizer)}))
    kept = tuple(resumed["stop_tokens"]) if resumed else now
    if kept != now:
        message = f"The run keeps the stop tokens {kept} that it began with; a new one gets {now}."
        warnings.warn(message, stacklevel=2)
    return kept


def _prompt_limit(
    config: RLHFSettings, policy: LanguagePolicy, resumed: Mapping[str, Any] | None
) -> int:
    models = [m for m in (policy.model, policy.critic) if isinstance(m, Architecture)]
    positions = min(model.max_length for model in models)
    room = positions - config.max_new_tokens
    if room < (config.max_prompt_tokens or 1):
        raise ValueError(
            f"max_new_tokens is {config.max_new_tokens} and max_prompt_tokens is "
            f"{config.max_prompt_tokens}, but the model has {positions} positions for prompt and "
            "completion together. Lower one of them."
        )
    return config.max_prompt_tokens or min(room, (resumed or {}).get("max_prompt_tokens", room))


def _shaping(config: RLHFSettings) -> RewardShaping:
    own: dict[str, Any] = {
        "kl_coef": 0.0 if callable(config.kl_coef) else config.kl_coef,
        "kl_in_reward": config.algorithm != "grpo",
        "kl_estimator": config.kl_estimator or "k1",
    }
    names = {field.name for field in dataclasses.fields(RewardShaping)} - own.keys()
    return RewardShaping(**own, **{name: getattr(config, name) for name in names})
