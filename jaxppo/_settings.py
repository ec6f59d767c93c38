"""The fields that every kind of run shares, and the learner that they describe."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import optax

from jaxppo import advantages, losses
from jaxppo._fields import FRACTION, NON_NEGATIVE, POSITIVE, Checked, Limit, setting
from jaxppo._packing import PackingLearner
from jaxppo._paths import check_local
from jaxppo._task import Task
from jaxppo.learner import Learner
from jaxppo.types import AdvantageFunction, Array, Policy, Scalar

_MAX_INT32 = 2**31 - 1
_FIELDS_OF_TERM = {
    "policy": ("clip", "dual_clip"),
    "value": ("value_coef", "value_clip"),
    "entropy": ("entropy_coef",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    epochs: int = setting(4, "Passes over each rollout.", POSITIVE, most=100_000)
    minibatches: int = setting(4, "Gradient steps in each epoch.", POSITIVE)
    micro_batches: int = setting(
        1,
        "Parts in which a minibatch's gradient is computed. It saves memory and gives the same "
        "gradient.",
        POSITIVE,
        free_on_resume=True,
    )
    learning_rate: float | Callable[[Array], Scalar] = setting(
        3e-4, "Adam's rate, or an optax schedule over the planned gradient steps.", NON_NEGATIVE
    )
    critic_learning_rate: float | Callable[[Array], Scalar] | None = setting(
        None, "Another rate for what only the value depends on.", NON_NEGATIVE
    )
    anneal_learning_rate: bool = setting(False, "Lower the rates linearly to 0 over the run.")
    optimizer: optax.GradientTransformation | None = setting(
        None, "Any optax optimiser, with its own rate. None: Adam with eps 1e-5."
    )
    max_grad_norm: float | None = setting(0.5, "Clip the gradient to this norm.", POSITIVE)
    target_kl: float | None = setting(
        0.6,
        "The KL brake: a minibatch with more KL ends its iteration, and halves the policy's rate "
        "for a while.",
        POSITIVE,
    )
    critic_warmup: int = setting(
        0, "Iterations at the start in which only the critic learns.", NON_NEGATIVE
    )

    gamma: float = setting(0.99, "The discount.", FRACTION)
    gae_lambda: float = setting(0.95, "GAE's trade between bias (0) and variance (1).", FRACTION)
    advantage: AdvantageFunction | None = setting(
        None, "A function from a trajectory to advantages and value targets. None: GAE."
    )
    normalize_advantages: bool = setting(True, "Give each rollout's advantages mean 0 and std 1.")
    clip: float = setting(0.2, "How far the probability ratio may usefully move from 1.", POSITIVE)
    dual_clip: float | None = setting(
        None,
        "A cap on the ratio where the advantage is negative.",
        Limit("above 1", lambda x: x > 1),
    )
    value_clip: float | None = setting(None, "How far a value may usefully move.", POSITIVE)
    value_coef: float = setting(0.5, "The weight of the squared value error.", NON_NEGATIVE)
    entropy_coef: float = setting(0.0, "The weight of the entropy bonus.", NON_NEGATIVE)
    loss_terms: Mapping[str, losses.Term | None] = setting(
        {}, "Terms to add, or to replace by name: policy, value, entropy. None removes one."
    )

    seed: int = setting(
        0, "Seeds the weights, envs and sampling.", Limit("0 to 2^32 - 1", lambda x: 0 <= x < 2**32)
    )
    init_from: str | os.PathLike[str] | None = setting(
        None, "A run folder whose latest weights and normalisers start this run."
    )
    devices: int | None = setting(
        None, "How many devices to use. None: all.", POSITIVE, free_on_resume=True
    )
    model_shards: int = setting(
        1,
        "Devices that share one copy of the weights and the optimiser's state.",
        POSITIVE,
        free_on_resume=True,
    )
    coordinator: str | None = setting(
        None,
        "For several processes: process 0's host:port, or auto on Slurm, Open MPI or a TPU pod.",
        free_on_resume=True,
    )
    num_processes: int | None = setting(
        None, "How many processes meet at the coordinator.", POSITIVE, free_on_resume=True
    )
    process_id: int | None = setting(
        None, "This process's number, from 0.", NON_NEGATIVE, free_on_resume=True
    )
    run_dir: str | os.PathLike[str] | None = setting(
        None,
        "The run's folder; an existing run resumes. None: a new one under runs/.",
        free_on_resume=True,
    )
    checkpoint_every: int | None = setting(
        None,
        "Iterations between checkpoints. None: about once a minute.",
        POSITIVE,
        free_on_resume=True,
    )
    eval_every: int | None = setting(
        None,
        "Iterations between evaluations; the last is evaluated too. None: never.",
        POSITIVE,
        free_on_resume=True,
    )
    callbacks: tuple[Callable[[Any], bool | None], ...] = setting(
        (),
        "Each is called with a Progress after every iteration; True stops the run.",
        free_on_resume=True,
    )
    wandb_project: str | None = setting(
        None, "Log to this Weights & Biases project too.", free_on_resume=True
    )
    quiet: bool = setting(False, "Print no plan and no progress.", free_on_resume=True)

    def __post_init__(self) -> None:
        for name in ("run_dir", "init_from"):
            check_local(getattr(self, name), name)
        super().__post_init__()
        for name, term in self.loss_terms.items():
            _check_term(name, term)
            self._refuse_unused(f"loss_terms replaces {name!r}", *_FIELDS_OF_TERM.get(name, ()))
        if not self._terms():
            raise ValueError("loss_terms removes every term, which leaves nothing to learn from.")
        if self.optimizer is not None:
            reason = "optimizer has its own rate"
            self._refuse_unused(reason, "learning_rate", "critic_learning_rate")
        if self.advantage is not None:
            self._refuse_unused("advantage replaces GAE", "gae_lambda")
        for name in ("run_dir", "init_from"):
            if getattr(self, name) == "":
                raise ValueError(f"{name} is empty; give a folder, or None.")
        if self.wandb_project == "":
            raise ValueError("wandb_project is empty; give a name, or None.")
        self._check_processes()

    def _check_processes(self) -> None:
        if self.coordinator is None:
            self._refuse_unused("coordinator is None", "num_processes", "process_id")
        elif self.coordinator != "auto":
            host, _, port = self.coordinator.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 2**16) or "/" in host:
                raise ValueError(f"coordinator is {self.coordinator!r}; use 'host:port' or 'auto'.")
            if self.num_processes is None or self.process_id is None:
                raise ValueError("A coordinator's address needs num_processes and process_id too.")
        if self.num_processes and (self.process_id or 0) >= self.num_processes:
            raise ValueError(
                f"process_id is {self.process_id}, but counts from 0, and so must be below "
                f"num_processes={self.num_processes}."
            )

    @property
    def _iterations(self) -> int:
        raise NotImplementedError

    def _build(self) -> contextlib.AbstractContextManager[Task]:
        """Opens what the run needs, such as envs, for as long as the context lasts."""
        raise NotImplementedError

    def _build_resumed(self, stored: Mapping[str, Any]) -> contextlib.AbstractContextManager[Task]:
        """As `_build`, given what `Task.stored` gave when the run began."""
        return self._build()

    def _terms(self) -> dict[str, losses.Term]:
        fields = {name: getattr(self, name) for names in _FIELDS_OF_TERM.values() for name in names}
        terms = {**losses.ppo_terms(**fields), **self.loss_terms}
        return {name: term for name, term in terms.items() if term is not None}

    def _learner(
        self, policy: Policy, iterations: int, shards: int, reward_discount: Scalar | None = None
    ) -> Learner:
        per_iteration = self.epochs * self.minibatches
        if iterations * per_iteration > _MAX_INT32:
            raise ValueError(
                f"The run would take {iterations * per_iteration:,} gradient steps; the limit is "
                f"{_MAX_INT32:,}. Shorten it, or use larger rollouts."
            )

        def step_size(step: Array, group: str) -> Scalar:
            iteration = step // per_iteration
            rate = self.learning_rate
            if group == "critic" and self.critic_learning_rate is not None:
                rate = self.critic_learning_rate
            size = 1.0 if self.optimizer else rate(step) if callable(rate) else rate
            if self.anneal_learning_rate:
                size = size * (1 - iteration / iterations)
            if group != "critic" and self.critic_warmup:
                size = jnp.where(iteration < self.critic_warmup, 0.0, size)
            return size

        # A user's optimiser may depend on the parameters' shapes, and sharding does.
        return (Learner if self.optimizer or self.model_shards > 1 else PackingLearner)(
            policy=policy,
            terms=self._terms(),
            advantage=self.advantage or advantages.gae_targets(self.gamma, self.gae_lambda),
            optimizer=self.optimizer or optax.adam(1.0, eps=1e-5),
            step_size=step_size,
            max_grad_norm=self.max_grad_norm,
            epochs=self.epochs,
            minibatches=self.minibatches,
            micro_batches=self.micro_batches,
            target_kl=self.target_kl,
            normalize_advantages=self.normalize_advantages,
            reward_discount=reward_discount,
            clip=self.clip,
            shards=shards,
            frozen_stats_iterations=self.critic_warmup,
            unit_rate=self.optimizer is None,
        )

    def _check_split(self, items: int, what: str, devices: int = 1) -> None:
        """Refuses a rollout that does not divide evenly; no step is dropped or seen twice."""
        parts = {"minibatches": self.minibatches, "micro_batches": self.micro_batches}
        total = self.minibatches * self.micro_batches * devices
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
            f"loss_terms[{name!r}] is {term!r}, but must be losses.Term(function, weight=...)."
        )
    if term is not None and not math.isfinite(term.weight):
        raise ValueError(f"loss_terms[{name!r}] has the weight {term.weight}; use a finite one.")
