"""The RLHF collector: draws prompts, generates, scores, and spreads the reward over the tokens."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxppo._devices import sharding
from jaxppo.lm.data import Examples, Prompts, stream_indices
from jaxppo.lm.models import Completions, Context, Sampler, own_params
from jaxppo.lm.rewards import Scorer
from jaxppo.lm.stages import mixing
from jaxppo.lm.stages.evaluation import metrics_of, sample_and_score
from jaxppo.lm.stages.shaping import Shaping, ShapingState, last_token
from jaxppo.types import Array, Metrics, Trajectory, Variables


class State(NamedTuple):
    batches: Array
    """How many batches of prompts were drawn, which is all that the stream has to remember."""
    shaping: ShapingState


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLHFCollector:
    sampler: Sampler
    scorer: Scorer
    shaping: Shaping
    prompts: Prompts
    prompts_per_batch: int
    group_size: int
    seed: int
    mesh: Mesh
    iterations: int
    always_reference: bool
    """If False and the KL coefficient is 0, it runs only at the start and end, for the logs."""
    supervised: Examples | None = None

    traceable = False

    def init(self, variables: Variables, key: Array) -> State:
        return State(jnp.zeros((), jnp.int32), self.shaping.init())

    def collect(
        self, variables: Variables, state: State, key: Array
    ) -> tuple[State, Trajectory, Metrics]:
        if "kl_coef" in variables.coefficients:
            shaping = state.shaping._replace(kl_coef=variables.coefficients["kl_coef"])
            state = state._replace(shaping=shaping)
        variables = for_sampling(variables)
        count, size = self.prompts_per_batch, len(self.prompts)
        drawn = int(state.batches) * count
        groups = np.arange(count, dtype=np.int32).repeat(self.group_size)
        rows = self.prompts.take(stream_indices(self.seed, drawn, count, size)[groups])
        needed = self.always_reference or bool(state.shaping.kl_coef)
        with_reference = needed or int(state.batches) in (0, self.iterations - 1)
        samples, report = sample_and_score(
            self.sampler, self.scorer, variables, rows, key, with_reference
        )
        assert report.returns is not None
        metrics = metrics_of(report, "episode") | {
            **_spread(report.returns, self.group_size),
            "rollout/steps": report.lengths.sum(),
            "rollout/real_token_share": samples.real_share,
            "rollout/kl_coef": state.shaping.kl_coef,
            "rollout/prompt_passes": (drawn + count) / size,
        }
        done = (
            samples.completions if needed else samples.completions._replace(reference_log_prob=None)
        )
        arrays = samples.context, done, report.returns, report.kl, groups
        arrays = jax.device_put(arrays, sharding.by_row(self.mesh))
        batch = int(state.batches)
        state, trajectory = completions_to_trajectory(self.shaping, state, *arrays)
        trajectory = mixing.attached(trajectory, self.supervised, self.seed, batch)
        state = jax.device_put(state, sharding.replicated(self.mesh))
        return state, jax.device_put(trajectory, sharding.by_row(self.mesh)), metrics

    def trajectory_shapes(self, prompt_tokens: int) -> Trajectory:
        rows = self.prompts_per_batch * self.group_size

        def blank() -> Trajectory:
            prompt = jnp.zeros((rows, prompt_tokens), jnp.int32)
            tokens = jnp.zeros((rows, self.sampler.max_new_tokens), jnp.int32)
            numbers, each = tokens.astype(jnp.float32), jnp.zeros(rows)
            done = Completions(tokens, tokens > 0, each > 0, numbers, numbers, numbers)
            state = State(jnp.zeros((), jnp.int32), self.shaping.init())
            context = {"tokens": prompt, "mask": prompt > 0}
            _, trajectory = completions_to_trajectory(
                self.shaping, state, context, done, each, each, tokens[:, 0]
            )
            return mixing.attached(trajectory, self.supervised, self.seed, 0)

        return jax.eval_shape(blank)


def for_sampling(variables: Variables) -> Variables:
    """Only what the model reads, so that training and evaluation share their programs."""
    return Variables(own_params(variables), frozen=variables.frozen)


def _spread(scores: np.ndarray, group_size: int) -> Metrics:
    """Whether the scores tell completions apart. Equal ones give exactly 0."""
    metrics: Metrics = {"rollout/score_std": float((scores.astype(float) - scores[0]).std())}
    if group_size > 1:
        groups = scores.reshape(-1, group_size)
        metrics["rollout/equal_groups"] = float((groups == groups[:, :1]).all(axis=1).mean())
    return metrics


@functools.partial(jax.jit, static_argnums=0)
def completions_to_trajectory(
    shaping: Shaping,
    state: State,
    context: Context,
    done: Completions,
    scores: Array,
    kl: Array,
    groups: Array,
) -> tuple[State, Trajectory]:
    """Makes a trajectory of completions. `scores`, `kl` and `groups` are `[rows]`."""
    assert done.value is not None
    known = done.reference_log_prob is not None
    reference = done.reference_log_prob if done.reference_log_prob is not None else done.log_prob
    moved, scores = shaping.scores(state.shaping, scores, done.finished)
    last = last_token(done.mask)
    per_row = {
        "group": groups,
        "score": scores,
        "finished": done.finished,
        "kl_coef": moved.kl_coef,
    }
    extras = {name: jnp.broadcast_to(x[..., None], last.shape) for name, x in per_row.items()}
    trajectory = Trajectory(
        observation=None,
        action=done.tokens,
        log_prob=done.log_prob,
        value=done.value,
        reward=shaping.rewards(moved, scores, done.log_prob, reference, done.mask),
        next_value=jnp.where(last, 0.0, jnp.roll(done.value, -1, axis=1)),
        # The score judges a cut completion as it stands, so no value follows that either.
        terminated=last,
        truncated=jnp.zeros_like(last),
        mask=done.mask,
        context=context | {"completion_tokens": done.tokens, "completion_mask": done.mask},
        extras=extras | ({"reference_log_prob": reference} if known else {}),
    )
    return State(state.batches + 1, shaping.adapt(moved, kl)), trajectory
