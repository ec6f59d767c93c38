"""The RLHF collector: draws prompts, generates, scores, and spreads the reward over the tokens."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxppo._devices import sharding
from jaxppo.lm.conversations import ConversationEnv
from jaxppo.lm.data import ROWS, Examples, Prompts, stream_indices
from jaxppo.lm.models import Completions, Context, Sampler, own_params
from jaxppo.lm.rewards import LoadedRewardModel, Scorer
from jaxppo.lm.stages import mixing
from jaxppo.lm.stages.report import Report
from jaxppo.lm.stages.rollouts import ScoredSamples, joined, sample_and_score
from jaxppo.lm.stages.shaping import RewardShaping, ShapingState, last_token, next_values
from jaxppo.types import Array, Metrics, Trajectory, Variables


class RLHFCollectorState(NamedTuple):
    batches: Array
    """One for each iteration, which is all that the stream of prompts has to remember."""
    shaping: ShapingState
    redrawn: Array | None = None
    """The batches that dynamic sampling drew besides. None without it, so checkpoints have none."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLHFCollector:
    sampler: Sampler
    scorer: Scorer | None
    shaping: RewardShaping
    prompts: Prompts
    left_out: frozenset[int] = frozenset()
    """The prompts that are too long, of those that the run could draw."""
    prompts_per_batch: int
    group_size: int
    seed: int
    mesh: Mesh
    iterations: int
    always_reference: bool
    """If False and the KL coefficient is 0, it runs only at the start and end, for the logs."""
    supervised: Examples | None = None
    env: ConversationEnv | None = None
    redraws: int = 0
    saves_completions: bool = False
    gradient_steps: int = 1
    """In an iteration."""
    progress: list[int] = dataclasses.field(default_factory=lambda: [0, 1], compare=False)
    """As reward functions were last told it, so that an evaluation can tell them the same."""

    traceable = False

    @property
    def reward_models(self) -> list[LoadedRewardModel]:
        return list(self.scorer.models.values()) if self.scorer else []

    def init(self, variables: Variables, key: Array) -> RLHFCollectorState:
        redrawn = jnp.zeros((), jnp.int32) if self.redraws else None
        return RLHFCollectorState(jnp.zeros((), jnp.int32), self.shaping.init(), redrawn)

    def collect(
        self, variables: Variables, state: RLHFCollectorState, key: Array
    ) -> tuple[RLHFCollectorState, Trajectory, Metrics]:
        if "kl_coef" in variables.coefficients:
            shaping = state.shaping._replace(kl_coef=variables.coefficients["kl_coef"])
            state = state._replace(shaping=shaping)
        variables = for_sampling(variables)
        iteration, count = int(state.batches), self.prompts_per_batch
        needed = self.always_reference or bool(state.shaping.kl_coef)
        with_reference = needed or iteration in (0, self.iterations - 1)
        earlier = iteration + int(state.redrawn or 0)
        batches: list[ScoredSamples] = []
        while len(batches) <= self.redraws and _groups_with_spread(batches) < count:
            own_key = jax.random.fold_in(key, ROWS + len(batches)) if batches else key
            batches.append(
                self._draw(variables, earlier + len(batches), own_key, with_reference, iteration)
            )
        drawn = joined(batches)
        samples, report = drawn.samples, drawn.report
        assert report.returns is not None
        rows = _chosen_rows(report, count)
        done = (
            samples.completions if needed else samples.completions._replace(reference_log_prob=None)
        )
        arrays = samples.context, done, report.returns, report.kl
        groups = np.arange(count, dtype=np.int32).repeat(self.group_size)
        placed = self.sampler.placed((*jax.tree.map(lambda x: x[rows], arrays), groups))
        after, trajectory = completions_to_trajectory(self.shaping, state, *placed)

        trained = np.zeros(len(report.returns), bool)
        trained[rows] = sharding.to_host(trajectory.context["trained"])
        for record, flag in zip(drawn.records, trained, strict=True):
            record["trained"] = flag
        usable = len(self.prompts) - len(self.left_out)
        metrics = drawn.metrics("episode", self.saves_completions) | {
            **_spread(report),
            "rollout/steps": report.lengths.sum(),
            "rollout/real_token_share": samples.real_share,
            "rollout/kl_coef": state.shaping.kl_coef,
            "rollout/prompt_passes": (earlier + len(batches)) * count / usable,
        }
        if self.redraws or self.shaping.drop_unfinished or not trained.all():
            metrics["rollout/left_out"] = int((~trained).sum())
        if after.redrawn is not None:
            metrics["rollout/redraws"] = len(batches) - 1
            after = after._replace(redrawn=after.redrawn + len(batches) - 1)
        trajectory = self._completed(trajectory, iteration)
        after = jax.device_put(after, sharding.replicated(self.mesh))
        return after, jax.device_put(trajectory, sharding.by_row(self.mesh)), metrics

    def _completed(self, trajectory: Trajectory, iteration: int) -> Trajectory:
        sampler = self.sampler
        if not sampler.scores_again and sampler.policy.model.compute_dtype != "float32":
            sampled_in = np.full(trajectory.mask.shape, iteration, np.int32)
            trajectory = trajectory.replace(extras={**trajectory.extras, "sampled_in": sampled_in})
        return mixing.attached(trajectory, self.supervised, self.seed, iteration)

    def _draw(
        self, variables: Variables, batch: int, key: Array, with_reference: bool, iteration: int
    ) -> ScoredSamples:
        count, steps = self.prompts_per_batch, self.gradient_steps
        indices = stream_indices(self.seed, batch * count, count, len(self.prompts), self.left_out)
        rows = self.prompts.take(indices.repeat(self.group_size))
        self.progress[:] = iteration * steps, self.iterations * steps
        return sample_and_score(
            *(self.sampler, self.scorer, variables, rows, key),
            *(with_reference, self.env, self.progress),
        )

    def trajectory_shapes(self, prompt_tokens: int) -> Trajectory:
        rows = self.prompts_per_batch * self.group_size

        def blank() -> Trajectory:
            prompt = jnp.zeros((rows, prompt_tokens), jnp.int32)
            tokens = jnp.zeros((rows, self.sampler.max_new_tokens), jnp.int32)
            numbers, each = tokens.astype(jnp.float32), jnp.zeros(rows)
            reference = numbers if self.always_reference or self.shaping.kl_coef else None
            done = Completions(tokens, tokens > 0, each > 0, numbers, reference, numbers)
            state = RLHFCollectorState(jnp.zeros((), jnp.int32), self.shaping.init())
            context = {"tokens": prompt, "mask": prompt > 0}
            _, trajectory = completions_to_trajectory(
                self.shaping, state, context, done, each, each, tokens[:, 0]
            )
            return self._completed(trajectory, 0)

        return jax.eval_shape(blank)


def for_sampling(variables: Variables) -> Variables:
    """Keeps only what the model reads, so that training and evaluation share their programs."""
    return Variables(own_params(variables), frozen=variables.frozen)


def _have_spread(report: Report) -> np.ndarray:
    """Returns, for each group, whether two of its scores differ."""
    assert report.returns is not None
    scores = report.returns.reshape(-1, report.samples)
    return np.fmax.reduce(scores, axis=1) > np.fmin.reduce(scores, axis=1)


def _chosen_rows(report: Report, groups: int) -> np.ndarray:
    """Picks the rows of the first groups whose scores differ. If too few do, others fill in.

    This is DAPO's dynamic sampling (Yu et al. 2025, arXiv:2503.14476).
    """
    chosen = np.sort(np.argsort(~_have_spread(report), kind="stable")[:groups])
    return (chosen[:, None] * report.samples + np.arange(report.samples)).ravel()


def _groups_with_spread(batches: list[ScoredSamples]) -> int:
    return sum(int(_have_spread(batch.report).sum()) for batch in batches)


def _spread(report: Report) -> Metrics:
    """Measures whether the scores tell completions apart. Equal ones give exactly 0."""
    assert report.returns is not None
    scores = report.returns[~np.isnan(report.returns)].astype(float)
    metrics: Metrics = (
        {"rollout/score_std": float((scores - scores[0]).std())} if len(scores) else {}
    )
    if report.samples > 1:
        metrics["rollout/equal_groups"] = float((~_have_spread(report)).mean())
    return metrics


@functools.partial(jax.jit, static_argnums=0)
def completions_to_trajectory(
    shaping: RewardShaping,
    state: RLHFCollectorState,
    context: Context,
    done: Completions,
    scores: Array,
    kl: Array,
    groups: Array,
) -> tuple[RLHFCollectorState, Trajectory]:
    """Makes a trajectory of completions. `scores`, `kl` and `groups` are `[rows]`.

    A row whose score is NaN has none, and is not trained on.
    """
    assert done.value is not None
    known = done.reference_log_prob is not None
    reference = done.reference_log_prob if done.reference_log_prob is not None else done.log_prob
    moved, scores = shaping.scores(state.shaping, scores, done.finished)
    scored = ~jnp.isnan(scores)
    scores = jnp.where(scored, scores, 0.0)
    trained = scored & done.finished if shaping.drop_unfinished else scored
    reward = shaping.rewards(moved, scores, done.log_prob, reference, done.mask, done.env_reward)
    context = context | {"completion_tokens": done.tokens, "completion_mask": done.written}
    context |= {"group": groups, "return": reward.sum(axis=1), "scored": scored, "trained": trained}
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
        reward=reward,
        next_value=next_values(done.value, done.mask),
        # The score judges an unfinished completion as it stands, so no value follows that either.
        terminated=last,
        truncated=jnp.zeros_like(last),
        mask=done.mask & trained[:, None],
        context=context,
        extras=extras | ({"reference_log_prob": reference} if known else {}),
    )
    return state._replace(batches=state.batches + 1, shaping=shaping.adapt(moved, kl)), trajectory
