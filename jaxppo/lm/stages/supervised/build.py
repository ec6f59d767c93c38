"""Turns a supervised stage's config into the task that the runner runs."""

import dataclasses
import statistics
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxppo._backends import transformer_tuning
from jaxppo._update import named_coefficients
from jaxppo.lm.data import MAX_COUNT, Examples, chats, load_examples, stream_indices
from jaxppo.lm.hub import read_chat_template
from jaxppo.lm.models import LanguagePolicy, by_layer, packing
from jaxppo.lm.stages import batches, plan_lines
from jaxppo.lm.stages.pass_memory import PolicyMemory, language_footprint
from jaxppo.lm.stages.start import StageStart
from jaxppo.lm.stages.stored import file_names
from jaxppo.lm.stages.supervised import health
from jaxppo.lm.stages.supervised.collector import SupervisedCollector
from jaxppo.lm.stages.supervised.learner import SupervisedLearner
from jaxppo.lm.stages.supervised.objectives import Objective, RankedLikelihoods
from jaxppo.lm.stages.supervised.settings import SupervisedSettings, iterations_for
from jaxppo.lm.stages.supervised.setup import StageSetup
from jaxppo.task import Evaluator, Need, Reporting, Shapes, Task, Weights
from jaxppo.types import Metrics, Tree, Variables

_ROUNDED = 128
_SHOWN = ("eval/length", "eval/loss", "eval/accuracy")
_QUANTILES = [statistics.NormalDist().inv_cdf((n + 0.5) / 32) for n in range(32)]


def build_task(
    config: SupervisedSettings,
    resumed: Mapping[str, Any] | None,
    make_setup: Callable[[StageStart, Any], StageSetup],
    objective: Objective,
) -> Task:
    """Reads and checks all the data. The weights are read only when the run starts."""
    start = StageStart(config, resumed)
    template = config.chat_template and read_chat_template(str(config.chat_template))
    setup = make_setup(start, template)
    collector, held_out = _collector(start, setup, objective, "data"), None
    if config.eval_data is not None:
        held_out = _collector(start, setup, objective, "eval_data", collector.length)
    _warn_of_unread_settings(config, setup, collector)
    iterations = iterations_for(config.passes, collector.batches_per_pass)
    if iterations > MAX_COUNT:
        raise ValueError(
            f"The run would take {iterations:,} gradient steps; the limit is {MAX_COUNT:,}."
        )

    def record() -> dict[str, Any]:
        shared = start.record(setup.policy, setup.tokenizer)
        shared["digests"]["data"] = collector.examples.fingerprint
        return {
            "kind": config._kind,
            **shared,
            **setup.stored(),
            "chat_template": template,
            "batches_per_pass": collector.batches_per_pass,
            "eval_data": file_names(config.eval_data),
        }

    learner: Any = SupervisedLearner(
        policy=collector.policy,
        objective=collector.objective,
        optimizer=by_layer(config.optimizer) if config.optimizer else optax.adam(1.0),
        coefficients=config.coefficients,
        anneal_over=iterations if config.anneal_learning_rate else None,
        shards=start.mesh.size,
    )
    return Task(
        config=config,
        learner=learner,
        collector=collector,
        mesh=start.mesh,
        rows=config.batch_size,
        iterations=iterations,
        steps_per_iteration=config.batch_size * setup.policy.together * collector.length,
        hooks=start.hooks(record, setup.agent, **_hooks(config, setup, collector, held_out)),
    )


def _collector(
    start: StageStart, setup: StageSetup, objective: Objective, field: str, least_length: int = 0
) -> SupervisedCollector:
    config, edition, pairs = start.config, start.tokenization.edition, setup.policy.together == 2
    given = getattr(config, field)
    examples = load_examples(
        given, field, setup.encode, pairs=pairs, columns=config.columns, edition=edition
    )
    if isinstance(objective, RankedLikelihoods) and examples.margins.any() and edition > 1:
        objective = objective.for_margins()
    return SupervisedCollector(
        examples=examples,
        policy=_fitted(setup.policy, examples, config.batch_size // start.mesh.size),
        objective=objective,
        batch_size=config.batch_size,
        length=max(batches.padded_length(examples, setup.longest), least_length),
        seed=config.seed,
        mesh=start.mesh,
    )


def _hooks(
    config: SupervisedSettings,
    setup: StageSetup,
    collector: SupervisedCollector,
    held_out: SupervisedCollector | None,
) -> dict[str, Any]:
    def evaluate(weights: Weights, frozen: Tree) -> Metrics:
        """With the first coefficients, so that a run's evaluations can be compared."""
        assert held_out
        first = named_coefficients.at_step(config.coefficients, {}, np.int32(0))  # type: ignore[arg-type]
        values = jax.tree.map(np.float32, jax.device_get(first))
        return held_out.evaluate(Variables(weights.params, None, frozen, values))

    return {
        "reporting": Reporting(
            overview=_overview(config, setup, collector, held_out),
            plan=lambda task: _plan(collector, task.iterations),
            progress={"loss": "loss/total"},
            checks=health.checks,
        ),
        "evaluator": Evaluator(
            evaluate if held_out else None, "eval/loss", lower_is_better=True, shown=_SHOWN
        ),
        "footprint": language_footprint(
            collector.policy,
            shapes=lambda _: Shapes(collector.policy.shapes(), collector.trajectory_shapes(), {}),
            needs=lambda _, shapes: _needs(collector, held_out or collector, shapes),
            rollout_fields="batch_size or max_length",
        ),
    }


def _needs(
    data: SupervisedCollector, held_out: SupervisedCollector, shapes: Shapes
) -> dict[str, Need]:
    rows = data.batch_size * data.policy.together // data.mesh.size
    scoring, learning = (
        PolicyMemory(x.policy, x.mesh, shapes, "max_length") for x in (held_out, data)
    )
    return {
        "scoring": scoring.scoring(rows, held_out.length - 1, held_out.length - 1),
        "the update": learning.update(rows, data.length - 1, data.length - 1),
    }


def _fitted(policy: LanguagePolicy, examples: Examples, size: int) -> LanguagePolicy:
    """Gives the policy micro-batches that suit a device's batches of `size` examples."""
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
