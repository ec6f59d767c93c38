"""Turns a supervised stage's config into the task that the runner runs."""

import dataclasses
import functools
import statistics
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxppo._backends import compiler, transformer_tuning
from jaxppo._devices import sharding
from jaxppo._update import named_coefficients
from jaxppo.lm.data import (
    MAX_COUNT,
    Examples,
    chats,
    load_examples,
    refuse_quoted_flags,
    stream_indices,
)
from jaxppo.lm.hub import read_chat_template
from jaxppo.lm.models import LanguagePolicy, blank_params, by_layer, digests, load_params, packing
from jaxppo.lm.stages import batches, pass_memory, plan_lines
from jaxppo.lm.stages.agent import RunOrigin
from jaxppo.lm.stages.commits import PinnedRevisions
from jaxppo.lm.stages.model_settings import dtype_for, tokenization_for
from jaxppo.lm.stages.stored import file_names
from jaxppo.lm.stages.supervised import health
from jaxppo.lm.stages.supervised.collector import SupervisedCollector
from jaxppo.lm.stages.supervised.learner import SupervisedLearner
from jaxppo.lm.stages.supervised.objectives import Objective, RankedLikelihoods
from jaxppo.lm.stages.supervised.settings import SupervisedSettings, iterations_for
from jaxppo.lm.stages.supervised.setup import StageSetup
from jaxppo.lm.stages.trained_tokens import TRANSFER
from jaxppo.task import (
    Compilation,
    Evaluator,
    Footprint,
    Need,
    Reporting,
    Shapes,
    Storage,
    Task,
    TaskHooks,
    Weights,
)
from jaxppo.types import Array, Metrics, Tree, Variables

_ROUNDED = 128
_QUANTILES = [statistics.NormalDist().inv_cdf((n + 0.5) / 32) for n in range(32)]


def build_task(
    config: SupervisedSettings,
    resumed: Mapping[str, Any] | None,
    make_setup: Callable[..., StageSetup],
    objective: Objective,
) -> Task:
    """Reads and checks all the data. The weights are read only when the run starts."""
    mesh = sharding.make_mesh(config.devices, config.model_shards)
    sharding.check_rows("batch_size", config.batch_size, mesh)
    tokenization, pins = (
        tokenization_for(config, resumed),
        PinnedRevisions((resumed or {}).get("commits", {})),
    )
    refuse_quoted_flags({} if resumed else config.chat_template_kwargs)
    source = tokenization.open(config.model, pins.pinned("model", config).revision)
    template = config.chat_template and read_chat_template(str(config.chat_template))
    typed = config.replace(dtype=dtype_for(config, resumed))
    setup = make_setup(typed, source, tokenization, template, resumed)
    policy, tokenizer = setup.policy, setup.tokenizer

    def collector_of(field: str, least: int = 0) -> SupervisedCollector:
        given, pairs = getattr(config, field), policy.together == 2
        examples = load_examples(
            given,
            field,
            setup.encode,
            pairs=pairs,
            columns=config.columns,
            edition=tokenization.edition,
        )
        own = objective
        if (
            isinstance(own, RankedLikelihoods)
            and examples.margins.any()
            and tokenization.edition > 1
        ):
            own = own.for_margins()
        length = max(batches.padded_length(examples, setup.longest), least)
        return SupervisedCollector(
            examples=examples,
            policy=_fitted(policy, examples, config.batch_size // mesh.size),
            objective=own,
            batch_size=config.batch_size,
            length=length,
            seed=config.seed,
            mesh=mesh,
        )

    collector = collector_of("data")
    held_out = None if config.eval_data is None else collector_of("eval_data", collector.length)
    _warn_of_unread_settings(config, setup, collector)
    iterations = iterations_for(config.passes, collector.batches_per_pass)
    if iterations > MAX_COUNT:
        raise ValueError(
            f"The run would take {iterations:,} gradient steps; the limit is {MAX_COUNT:,}."
        )
    base: dict[str, Tree] = {}

    def read_variables(_: LanguagePolicy, key: Array) -> Variables:
        variables = policy.init(key, functools.partial(load_params, mesh=mesh))
        base.update(variables.frozen["reference"] if config.lora else {})
        return variables

    @functools.cache
    def stored() -> dict[str, Any]:
        data = {"data": collector.examples.fingerprint}
        return {
            "kind": config._kind,
            "model": source.name,
            "commits": pins.commits,
            "dtype": policy.model.compute_dtype,
            **tokenization.to_record(),
            **setup.stored(),
            "chat_template": template,
            "trained_tokens": policy.model.trained_tokens or None,
            "batches_per_pass": collector.batches_per_pass,
            "eval_data": file_names(config.eval_data),
            "digests": digests.of_model("model", policy.model, tokenizer) | data,
        }

    def make_agent(weights: Weights) -> Any:
        return setup.agent(
            RunOrigin(stored()["digests"], None), weights.params["actor"], base or None
        )

    def evaluate(weights: Weights, frozen: Tree) -> Metrics:
        """With the first coefficients, so that a run's evaluations can be compared."""
        assert held_out
        first = named_coefficients.at_step(config.coefficients, {}, np.int32(0))  # type: ignore[arg-type]
        values = jax.tree.map(np.float32, jax.device_get(first))
        return held_out.evaluate(Variables(weights.params, None, frozen, values))

    hooks = TaskHooks(
        reporting=Reporting(
            overview=_overview(config, setup, collector, held_out),
            plan=lambda task: _plan(collector, task.iterations),
            progress={"loss": "loss/total"},
            checks=health.checks,
        ),
        storage=Storage(
            record=stored,
            transfer=TRANSFER,
            pinned=()
            if resumed
            else ("commits", "dtype", "trained_tokens", *tokenization.to_record()),
        ),
        evaluator=Evaluator(
            evaluate if held_out else None,
            "eval/loss",
            lower_is_better=True,
            shown=("eval/length", "eval/loss", "eval/accuracy"),
        ),
        compilation=Compilation(lambda *_: compiler.for_large_model()),
        with_optimizer=by_layer,
        footprint=Footprint(
            shapes=lambda _: _shapes(collector),
            needs=lambda _, shapes: _needs(collector, held_out or collector, shapes),
            traced=False,
            rollout_fields="batch_size or max_length",
            model="model",
            fewer_trained="train adapters with lora=lm.LoRA()",
            smaller_frozen=pass_memory.dtype_advice(policy),
            exact=True,
        ),
        read_variables=read_variables,
        make_agent=make_agent,
        any_seed=False,
    )
    learner: Any = SupervisedLearner(
        policy=collector.policy,
        objective=collector.objective,
        optimizer=by_layer(config.optimizer) if config.optimizer else optax.adam(1.0),
        coefficients=config.coefficients,
        anneal_over=iterations if config.anneal_learning_rate else None,
        shards=mesh.size,
    )
    return Task(
        config=config,
        learner=learner,
        collector=collector,
        mesh=mesh,
        rows=config.batch_size,
        iterations=iterations,
        steps_per_iteration=config.batch_size * policy.together * collector.length,
        hooks=hooks,
    )


def _fitted(policy: LanguagePolicy, examples: Examples, size: int) -> LanguagePolicy:
    """With parts that suit a device's batches of `size` examples."""
    rows = np.diff(examples.ends)
    lengths = rows.reshape(-1, examples.sides).sum(axis=1)
    # A batch is drawn without replacement, so its spread shrinks as it nears all of the data.
    count = min(size, len(lengths))
    spread = lengths.std() * (count * (1 - count / len(lengths))) ** 0.5
    totals = [count * lengths.mean() + x * spread for x in _QUANTILES]
    # Rounded, so that data of about one length share their programs.
    shortest = (1 << int(rows.min()).bit_length() - 1) // _ROUNDED * _ROUNDED
    budget = transformer_tuning.even_budget(
        packing.token_budget(policy.budget, policy.model), totals, int(lengths.mean()) // 4
    )
    return dataclasses.replace(policy, budget=budget, shortest=shortest)


def _warn_of_unread_settings(
    config: SupervisedSettings, setup: StageSetup, collector: SupervisedCollector
) -> None:
    names = set(config.chat_template_kwargs)
    if not collector.examples.is_chat:
        given = [x for x in ("chat_template_kwargs", "chat_template") if getattr(config, x)]
        for name in given:
            warnings.warn(f"{name} has no effect on this data: it is plain text.", stacklevel=2)
    elif unread := chats.unread(setup.tokenizer.pretrained, names):
        message = f"The chat template never reads {unread}, so giving that has no effect."
        warnings.warn(message, stacklevel=2)


def _overview(
    config: SupervisedSettings,
    setup: StageSetup,
    collector: SupervisedCollector,
    held_out: SupervisedCollector | None,
) -> dict[str, str]:
    examples, tokenizer, model = collector.examples, setup.tokenizer, setup.policy.model
    lines = {
        "model": plan_lines.model_line(config, model, tokenizer.source),
        "data": plan_lines.size_line(examples),
        "layout": plan_lines.layout_line(examples),
    }
    for number, label in enumerate(["chosen", "rejected"] if examples.sides == 2 else ["example"]):
        if model.head == "score":
            ids = examples.sequence(number)[0][:-1].tolist()
            place = "last" if model.is_decoder else "first"
            shown = plan_lines.excerpt(tokenizer.spell(ids))
            lines[label] = f"{shown} ({len(ids):,} tokens, scored at the {place})"
        else:
            lines[label] = plan_lines.marked_line(examples, number, tokenizer)
    if held_out:
        layout = plan_lines.layout_line(held_out.examples)
        lines["held out"] = plan_lines.size_line(held_out.examples)
        lines["held out"] += f" ({layout})" * (layout != lines["layout"])
    return lines


def _plan(collector: SupervisedCollector, iterations: int) -> str:
    examples, size = collector.examples, len(collector.examples)
    passes, rest = divmod(drawn := collector.drawn_after(iterations), size)
    last = stream_indices(collector.seed, passes * size, rest, size)
    steps = passes * int(examples.trained.sum()) + examples.trained_in(last)
    unit = "pairs" if examples.sides == 2 else "examples"
    return (
        f"{steps:,} steps, {drawn / size:.4g} pass{'es' * (drawn != size)}, {iterations:,} "
        f"iterations of one gradient step on up to {collector.batch_size} {unit}"
    )


def _shapes(collector: SupervisedCollector) -> Shapes:
    variables = jax.eval_shape(lambda: collector.policy.init(jax.random.key(0), blank_params))
    return Shapes(variables, collector.trajectory_shapes(), {})


def _needs(
    collector: SupervisedCollector, held_out: SupervisedCollector, shapes: Shapes
) -> dict[str, Need]:
    policy, mesh = collector.policy, collector.mesh
    rows, shards = collector.batch_size * policy.together // mesh.size, mesh.shape[sharding.MODEL]
    trained = sharding.bytes_per_device(shapes.variables.params, mesh)

    def passes(own: SupervisedCollector, backwards: bool) -> tuple[list[pass_memory.Pass], str]:
        length = own.length - 1
        advice = pass_memory.micro_batch_advice(
            own.policy, length, "max_length", backwards=backwards
        )
        return pass_memory.packed_passes(own.policy, rows, length, length, shards), advice

    (tokenization, for_reading), (learning, for_learning) = (
        passes(held_out, False),
        passes(collector, True),
    )
    return {
        "scoring": pass_memory.scoring(policy, tokenization, trained, for_reading),
        "the update": pass_memory.update(policy, learning, trained, mesh.size, for_learning),
    }
