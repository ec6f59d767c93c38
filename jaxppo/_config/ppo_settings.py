"""PPO's fields, and the learner that they describe."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax

from jaxppo import losses
from jaxppo._backends import packing
from jaxppo._config.fields import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Checked,
    Limit,
    refuse_unused,
    set_aside,
    setting,
)
from jaxppo._config.importing import import_named
from jaxppo._config.overrides import is_null, read_part
from jaxppo._update import named_coefficients
from jaxppo._utils.messages import shown
from jaxppo.learner import Learner
from jaxppo.method import Method, check_methods, coefficients_of
from jaxppo.task import Task, plan_of
from jaxppo.types import AdvantageFunction, Policy, Scalar, Schedule

_MAX_INT32 = 2**31 - 1
_FIELDS_OF_TERM = {
    "policy": ("clip", "dual_clip"),
    "value": ("value_coef", "value_clip"),
    "entropy": ("entropy_coef",),
}
_OF_THE_LEARNER = (
    *("learning_rate", "critic_learning_rate", "desired_kl", "max_grad_norm", "target_kl"),
    *("gamma", "gae_lambda", "clip"),
)


def _read_terms(table: Any, old: Mapping[str, Any]) -> Any:
    if not isinstance(table, dict):
        return table
    return {name: None if is_null(x) else read_part(old.get(name), x) for name, x in table.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(Checked):
    epochs: int = setting(4, "Passes over each rollout.", POSITIVE, most=100_000)
    minibatches: int = setting(4, "Gradient steps in each epoch.", POSITIVE)
    micro_batches: int = setting(
        1,
        "Accumulate a minibatch's gradient over so many micro-batches. It saves memory and gives "
        "the same gradient.",
        POSITIVE,
        free_on_resume=True,
    )
    learning_rate: float | Schedule = setting(
        3e-4,
        "Adam's rate. In Python also an optax schedule over the planned gradient steps.",
        NON_NEGATIVE,
    )
    critic_learning_rate: float | Schedule | None = setting(
        None, "A separate rate for the critic's own weights.", NON_NEGATIVE
    )
    anneal_learning_rate: bool = setting(False, "Lower the rates linearly to 0 over the run.")
    desired_kl: float | Schedule | None = setting(
        None,
        "Steer learning_rate so that a minibatch's KL stays near this. None: do not.",
        POSITIVE,
    )
    optimizer: optax.GradientTransformation | None = setting(
        None,
        "Any optax optimiser, with its own rate. None: Adam, whose eps is 1e-5, or 1e-8 for a "
        "language model.",
    )
    max_grad_norm: float | Schedule | None = setting(
        0.5, "Clip the gradient to this norm.", POSITIVE
    )
    target_kl: float | Schedule | None = setting(
        0.6,
        "KL early stopping: a minibatch with more KL ends its iteration, and halves the policy's "
        "rate for a while.",
        POSITIVE,
    )
    critic_warmup: int = setting(
        0, "Iterations at the start in which only the critic learns.", NON_NEGATIVE
    )

    gamma: float | Schedule = setting(0.99, "The discount.", FRACTION)
    gae_lambda: float | Schedule = setting(
        0.95, "GAE's trade between bias (0) and variance (1).", FRACTION
    )
    advantage: AdvantageFunction | None = setting(
        None,
        "A function from a trajectory to advantages and value targets. None: GAE.",
        read=lambda name, old: import_named(name),
    )
    normalize_advantages: bool = setting(True, "Give each rollout's advantages mean 0 and std 1.")
    clip: float | Schedule = setting(
        0.2, "The probability ratio is clipped to 1 plus or minus this.", POSITIVE
    )
    dual_clip: float | Schedule | None = setting(
        None,
        "A cap on the ratio where the advantage is negative.",
        Limit("above 1", lambda x: x > 1),
    )
    value_clip: float | Schedule | None = setting(
        None, "Clip a value's change from the rollout's to plus or minus this.", POSITIVE
    )
    value_coef: float | Schedule = setting(
        0.5, "The weight of the squared value error.", NON_NEGATIVE
    )
    entropy_coef: float | Schedule = setting(0.0, "The weight of the entropy bonus.", NON_NEGATIVE)
    loss_terms: Mapping[str, losses.Term | None] = setting(
        {},
        "Terms to add, or to replace by name: policy, value, entropy. None removes one.",
        read=_read_terms,
    )
    methods: Mapping[str, Method] = setting(
        {}, "Methods to add to PPO, by name. Their hooks run in this order."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_methods(self.methods)
        for name, term in self.loss_terms.items():
            _check_term(name, term)
            refuse_unused(self, f"loss_terms replaces {name!r}", *_FIELDS_OF_TERM.get(name, ()))
        if not (self._terms() or self.methods):
            raise ValueError("loss_terms removes every term, which leaves nothing to learn from.")
        if self.optimizer is not None:
            rates = "learning_rate", "critic_learning_rate", "desired_kl"
            refuse_unused(self, "optimizer has its own rate", *rates)
        if self.desired_kl is not None:
            self._check_desired_kl()
        if self.advantage is not None:
            refuse_unused(self, "advantage replaces GAE", "gae_lambda")
        for term in self._terms().values():
            if isinstance(term.weight, str) and term.weight not in self.coefficients:
                raise named_coefficients.unknown(term.weight, self.coefficients)

    @property
    def coefficients(self) -> dict[str, Scalar | Schedule]:
        """The numbers and schedules that are data in the run's state, by their path in here."""
        return self._own_coefficients() | coefficients_of(self.methods)

    def _own_coefficients(self) -> dict[str, Any]:
        """Leaves out those that would have no effect."""
        names = {*_OF_THE_LEARNER, *(x for names in _FIELDS_OF_TERM.values() for x in names)}
        names -= {x for term in self.loss_terms for x in _FIELDS_OF_TERM.get(term, ())}
        names -= {"learning_rate"} if self.optimizer else set()
        names -= {"gae_lambda"} if self.advantage else set()
        fields = {name: getattr(self, name) for name in sorted(names)}
        return {name: x for name, x in fields.items() if x is not None} | {
            _weight_of(name): term.weight
            for name, term in self.loss_terms.items()
            if term and not isinstance(term.weight, str)
        }

    def _terms(self) -> dict[str, losses.Term]:
        """Each reads its coefficients by name."""
        fields: dict[str, Any] = {
            name: None if getattr(self, name) is None else name
            for names in _FIELDS_OF_TERM.values()
            for name in names
        }
        terms: dict[str, Any] = losses.ppo_terms(**fields)
        for name, term in self.loss_terms.items():
            if term and not isinstance(term.weight, str):
                term = dataclasses.replace(term, weight=_weight_of(name))
            terms[name] = term
        return {name: term for name, term in terms.items() if term is not None}

    def _check_desired_kl(self) -> None:
        anneals = self.anneal_learning_rate and "anneal_learning_rate" not in self._from_preset
        cannot = anneals or callable(self.learning_rate) or self.epochs * self.minibatches == 1
        if cannot and set_aside(self, "desired_kl"):
            return
        refuse_unused(self, "desired_kl steers the rate", "anneal_learning_rate")
        if callable(self.learning_rate):
            raise ValueError("desired_kl steers the rate, so learning_rate must be a number.")
        if self.epochs * self.minibatches == 1:
            raise ValueError(
                "desired_kl needs two gradient steps in an iteration, because the KL is 0 at the "
                "first. Raise epochs or minibatches."
            )


def make_learner(
    config: PPOSettings,
    policy: Policy,
    iterations: int,
    shards: int,
    adam_epsilon: float = 1e-5,
    **others: Any,
) -> Learner:
    """`others` sets fields of the learner that depend on the kind of task."""
    per_iteration = config.epochs * config.minibatches
    if iterations * per_iteration > _MAX_INT32:
        raise ValueError(
            f"The run would take {iterations * per_iteration:,} gradient steps; the limit is "
            f"{_MAX_INT32:,}. Shorten it, or use larger rollouts."
        )

    coefficients, adam = config._own_coefficients(), optax.adam(1.0, eps=adam_epsilon)
    fields = {name: name for name in _OF_THE_LEARNER if name in coefficients} | {
        "policy": policy,
        "terms": config._terms(),
        "methods": config.methods,
        "coefficients": coefficients,
        "advantage": config.advantage,
        # Weights that are split over devices must keep their shapes.
        "optimizer": config.optimizer
        or (adam if getattr(config, "model_shards", 1) > 1 else packing.Elementwise(*adam)),
        "anneal_over": iterations if config.anneal_learning_rate else None,
        "critic_warmup": config.critic_warmup,
        "epochs": config.epochs,
        "minibatches": config.minibatches,
        "micro_batches": config.micro_batches,
        "normalize_advantages": config.normalize_advantages,
        "shards": shards,
        "frozen_stats_iterations": config.critic_warmup,
        "unit_rate": config.optimizer is None,
    }
    return Learner(**fields | others)  # type: ignore[arg-type]


def ppo_plan(task: Task) -> str:
    """Counts the work of a task whose learner may have been replaced."""
    learner = task.learner
    work = plan_of(task, getattr(learner, "epochs", None), getattr(learner, "minibatches", 1))
    return work + " (fewer with KL early stopping)" * (
        getattr(learner, "target_kl", None) is not None
    )


def check_split(config: PPOSettings, items: int, what: str, devices: int = 1) -> None:
    """Refuses a rollout that does not divide evenly; no step is dropped or seen twice."""
    parts = {"minibatches": config.minibatches, "micro_batches": config.micro_batches}
    total = config.minibatches * config.micro_batches * devices
    if items % total:
        named = [f"{name}={n}" for name, n in (parts | {"devices": devices}).items() if n > 1]
        raise ValueError(
            f"A rollout has {items} {what}, which cannot be split equally for "
            f"{' x '.join(named)}. Make it a multiple of {total}."
        )


def _check_term(name: Any, term: Any) -> None:
    if not isinstance(name, str) or name in ("", "total"):
        raise ValueError(f"loss_terms has the name {name!r}; use any text but 'total'.")
    if term is None and name not in _FIELDS_OF_TERM:
        raise ValueError(f"loss_terms removes {name!r}, but only {list(_FIELDS_OF_TERM)} exist.")
    if term is not None and not (isinstance(term, losses.Term) and callable(term.function)):
        raise ValueError(
            f"loss_terms[{name!r}] is {shown(term)}, but must be losses.Term(function, weight=...)."
        )
    if term is not None and not isinstance(term.per_step, bool):
        raise ValueError(f"loss_terms[{name!r}] has per_step={term.per_step!r}; use True or False.")
    if term is None or callable(term.weight) or isinstance(term.weight, str):
        return
    if not (
        hasattr(term.weight, "__float__")
        and jnp.ndim(term.weight) == 0
        and math.isfinite(term.weight)
    ):
        raise ValueError(
            f"loss_terms[{name!r}] has the weight {term.weight}; use a finite one, or a schedule."
        )


def _weight_of(term: str) -> str:
    return f"loss_terms.{term}.weight"
