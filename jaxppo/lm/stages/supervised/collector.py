"""Brings batches of examples to the devices: in turn for training, and all of them to evaluate."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxppo._backends import compiler
from jaxppo._devices import programs, sharding
from jaxppo.lm.data import Examples, stream_indices
from jaxppo.lm.models import LanguagePolicy
from jaxppo.lm.stages import batches
from jaxppo.lm.stages.supervised.objectives import Objective, sums
from jaxppo.types import Array, Evaluation, Metrics, Trajectory, Variables


@dataclasses.dataclass(frozen=True, kw_only=True)
class SupervisedCollector:
    """A `Collector` of examples. Each pass has its own order, and ends with what is left."""

    examples: Examples
    policy: LanguagePolicy
    objective: Objective
    batch_size: int
    length: int
    seed: int
    mesh: Mesh

    traceable = False

    @property
    def batches_per_pass(self) -> int:
        return math.ceil(len(self.examples) / self.batch_size)

    def init(self, variables: Variables, key: Array) -> dict[str, Array]:
        return {"batches": jnp.zeros((), jnp.int32)}

    def collect(
        self, variables: Variables, state: dict[str, Array], key: Array
    ) -> tuple[dict[str, Array], Trajectory, Metrics]:
        done, size = int(state["batches"]), len(self.examples)
        start, end = self.drawn_after(done), self.drawn_after(done + 1)
        indices = stream_indices(self.seed, start, end - start, size).tolist()
        rows, steps = self._rows(variables, indices)
        after = jax.device_put({"batches": np.int32(done + 1)}, sharding.replicated(self.mesh))
        return after, rows, {"rollout/steps": steps, "train/passes": end / size}

    def drawn_after(self, batches: int) -> int:
        passes, rest = divmod(batches, self.batches_per_pass)
        return passes * len(self.examples) + rest * self.batch_size

    def evaluate(self, variables: Variables) -> Metrics:
        """Returns means over every token or pair, however they fall into batches."""
        totals, size = collections.Counter[str](), len(self.examples)
        for start in range(0, size, self.batch_size):
            rows, _ = self._rows(variables, range(start, min(start + self.batch_size, size)))
            now = _evaluated(self.policy, variables, rows)
            found = sharding.to_host(self._measure(now, rows, dict(variables.coefficients)))
            totals.update({name: float(x) for name, x in found.items()})
        count = totals.pop("count")
        return {f"eval/{name}": x / count for name, x in totals.items()} | {"eval/count": count}

    def trajectory_shapes(self) -> Trajectory:
        arrays = batches.arrays_of(self.examples, [], self.batch_size, self.length)
        rows = jax.eval_shape(batches.as_trajectory, arrays)
        numbers = jax.ShapeDtypeStruct(rows.mask.shape, jnp.float32)
        return rows.replace(
            extras={"reference_log_prob": numbers} if self.policy.keeps_reference else {}
        )

    @functools.cached_property
    def _measure(self) -> Any:
        return programs.Shared(functools.partial(_sums, self.objective))

    def _rows(self, variables: Variables, indices: Sequence[int]) -> tuple[Trajectory, int]:
        """Puts examples on the devices. Also returns how many tokens are trained on."""
        arrays = batches.arrays_of(self.examples, indices, self.batch_size, self.length)
        rows = jax.device_put(batches.as_trajectory(arrays), sharding.by_row(self.mesh))
        if self.policy.keeps_reference:
            reference = Variables({"actor": variables.frozen["reference"]})
            log_prob = _evaluated(
                dataclasses.replace(self.policy, lora=None), reference, rows
            ).log_prob
            placed = jax.device_put(log_prob, sharding.by_row(self.mesh))
            rows = rows.replace(extras={"reference_log_prob": placed})
        return rows, int(arrays["trained"].sum())


def _evaluated(policy: LanguagePolicy, variables: Variables, rows: Trajectory) -> Evaluation:
    """Evaluates with only what the model reads, so that reference and policy share a program."""
    read = Variables(variables.params, frozen=variables.frozen if policy.lora else None)
    return _program()(policy, read, rows.replace(extras={}))


@functools.cache
def _program() -> Any:
    options = compiler.for_large_model()
    return jax.jit(LanguagePolicy.evaluate, static_argnums=0, compiler_options=options)


def _sums(
    objective: Objective, now: Evaluation, rows: Trajectory, coefficients: Mapping[str, Array]
) -> Metrics:
    count = objective.counted(rows.mask).sum()
    return sums(objective, now, rows, rows.mask, coefficients) | {"count": count}
