"""Samples completions and scores them, for RLHF's rollouts and for evaluation."""

import dataclasses
import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxppo._devices import processes
from jaxppo.lm.conversations import ConversationEnv, Transcripts, sample_conversations
from jaxppo.lm.data import Prompt, Prompts
from jaxppo.lm.models import Sampler, Samples
from jaxppo.lm.rewards import RewardLog, RewardScores, Scorer
from jaxppo.lm.stages.report import Report, as_lines, metrics_of
from jaxppo.types import Array, Metrics, Variables

ENV_PART = "env"


class ScoredSamples(NamedTuple):
    samples: Samples
    report: Report
    logged: dict[str, list[float]]
    """What reward functions gave `log_metric`."""
    records: list[dict[str, Any]]
    """For each row's line in the file of completions."""

    def metrics(self, prefix: str, with_lines: bool) -> Metrics:
        metrics = metrics_of(self.report, prefix)
        metrics |= {f"{prefix}/logged/{name}": np.mean(x) for name, x in self.logged.items()}
        if with_lines:
            phase = "eval" if prefix == "eval" else "train"
            metrics[f"{prefix}/completions"] = as_lines(self.report, phase, self.records)
        return metrics


def sample(
    sampler: Sampler,
    env: ConversationEnv | None,
    variables: Variables,
    rows: Prompts,
    key: Array,
    **options: bool,
) -> tuple[Samples, Transcripts | None]:
    """Samples one reply to each prompt, or with an env or tools a whole conversation."""
    if env:
        return sample_conversations(sampler, env, variables, rows, key, **options)
    return sampler(variables, rows.prompts, key, **options), None


def sample_and_score(
    sampler: Sampler,
    scorer: Scorer | None,
    variables: Variables,
    rows: Prompts,
    key: Array,
    with_reference: bool = True,
    env: ConversationEnv | None = None,
    progress: Sequence[int] = (0, 1),
) -> ScoredSamples:
    """Samples and rewards completions. `progress` is the gradient steps so far, and in all."""
    samples, exchanges = sample(sampler, env, variables, rows, key, with_reference=with_reference)
    done = samples.completions
    if exchanges:
        prompts = list(map(_as_given, rows.prompts, exchanges.prompts))
        rows = dataclasses.replace(rows, prompts=prompts)
    scores, notes = None, RewardLog(len(rows))
    if scorer:
        tokens = zip(np.asarray(done.tokens), np.asarray(done.written), strict=True)
        each: dict[str, Any] = {"completion_ids": [ids[kept].tolist() for ids, kept in tokens]}
        if exchanges:
            each |= {"completion_messages": exchanges.messages, "first_messages": exchanges.prompts}
        state = types.SimpleNamespace(global_step=progress[0], max_steps=progress[1])
        score = functools.partial(_score, scorer, rows, samples.texts, each, state)
        shared = sampler.mesh and processes.count() > 1
        scores, notes = _score_across_processes(score, len(rows)) if shared else score(slice(None))
    if env and env.gives_reward:
        scores = _with_env_reward(scores, np.asarray(done.env_reward).sum(axis=1))
    reference = np.asarray(done.reference_log_prob) if with_reference else np.float32("nan")
    report = Report(
        prompts=rows.prompts,
        completions=samples.texts,
        returns=scores.total if scores else None,
        parts=scores.parts if scores else {},
        kl=np.where(done.mask, done.log_prob - reference, 0).sum(axis=1),
        lengths=np.sum(done.mask, axis=1),
        finished=np.asarray(done.finished),
        truncated_prompts=samples.truncated,
        truncated_reward_inputs=scores.truncated if scores else np.zeros(len(rows), bool),
        samples=sampler.group_size,
        messages=exchanges.messages if exchanges else None,
        counts=exchanges.counts if exchanges else None,
    )
    records = [
        {"columns": {name: x[row] for name, x in rows.columns.items()} | extras}
        for row, extras in enumerate(notes.extras)
    ]
    return ScoredSamples(samples, report, notes.metrics, records)


def joined(batches: Sequence[ScoredSamples]) -> ScoredSamples:
    """Concatenates the batches that dynamic sampling drew."""
    if len(batches) == 1:
        return batches[0]
    samples, reports, logged, records = zip(*batches, strict=True)
    width = max(x.context["mask"].shape[1] for x in samples)
    contexts = [
        {name: np.pad(x, [(0, 0), (width - x.shape[1], 0)]) for name, x in batch.context.items()}
        for batch in samples
    ]
    tokens = np.array([x.completions.mask.sum() for x in samples])
    share = tokens.sum() / (tokens / [x.real_share for x in samples]).sum()
    _, done, texts, truncated, _ = zip(*samples, strict=True)
    whole = Samples(_join(contexts), _join(done), _join(texts), _join(truncated), share)
    names = [field.name for field in dataclasses.fields(Report) if field.name != "samples"]
    fields = {name: _join([getattr(x, name) for x in reports]) for name in names}
    report = dataclasses.replace(reports[0], **fields)
    return ScoredSamples(whole, report, _all_logged(logged), _join(records))


def _join(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], list):
        return [x for part in parts for x in part]
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


def _as_given(prompt: Prompt, first: Prompt) -> Prompt:
    """Keeps a row's text as text for the reward, unless an env has put its own in its place."""
    return prompt if first == [{"role": "user", "content": prompt}] else first


def _score(
    scorer: Scorer,
    rows: Prompts,
    texts: list[str],
    each: Mapping[str, Sequence[Any]],
    state: Any,
    share: slice,
) -> tuple[RewardScores, RewardLog]:
    rows = rows.take(range(len(rows))[share])
    notes = RewardLog(len(rows))
    optional: dict[str, Any] = {name: values[share] for name, values in each.items()}
    optional |= {
        "trainer_state": state,
        "log_metric": notes.log_metric,
        "log_extra": notes.log_extra,
    }
    return scorer(rows.prompts, texts[share], rows.columns, optional), notes


def _score_across_processes(score: Any, rows: int) -> tuple[RewardScores, RewardLog]:
    """Makes each process score its own completions, and gives every score to all."""
    own, share, notes = processes.own_share(rows), None, RewardLog(0)
    with processes.sharing_failures():
        if range(rows)[own]:
            scores, noted = score(own)
            share = *jax.tree.map(np.ndarray.tolist, scores), noted.metrics, noted.extras
    shares = filter(None, processes.gather(share))
    totals, parts, truncated, logged, extras = zip(*shares, strict=True)
    by_name = {name: np.concatenate([x[name] for x in parts], dtype="f") for name in parts[0]}
    notes.metrics, notes.extras = _all_logged(logged), _join(extras)
    total = np.concatenate(totals, dtype="f")
    return RewardScores(total, by_name, np.concatenate(truncated)), notes


def _all_logged(parts: Sequence[Mapping[str, list[float]]]) -> dict[str, list[float]]:
    names = sorted({name for part in parts for name in part})
    return {name: [x for part in parts for x in part.get(name, ())] for name in names}


def _with_env_reward(scores: RewardScores | None, env_reward: np.ndarray) -> RewardScores:
    total, parts, truncated = scores or (0, {}, np.zeros(len(env_reward), bool))
    if ENV_PART in parts:
        raise ValueError(f"The reward has a part {ENV_PART!r}, the name of the env's reward.")
    total = env_reward + np.nan_to_num(np.float32(total))
    return RewardScores(total, parts | {ENV_PART: env_reward}, truncated)


def evaluation_seed(seed: int) -> int:
    """Derives the seed of all of a run's evaluations, which is not the one that it trains with."""
    return (seed + 2**31) % 2**32
