"""Samples completions and scores them: the first half of a rollout, and all of an evaluation."""

import dataclasses
import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxppo._devices import processes
from jaxppo.lm.conversations import ConversationEnv, Exchanges, converse
from jaxppo.lm.data import Prompt, Prompts
from jaxppo.lm.models import Sampler, Samples
from jaxppo.lm.rewards import Notes, RewardScores, Scorer
from jaxppo.lm.stages.report import Report, as_lines, metrics_of
from jaxppo.types import Array, Metrics, Variables

ENV_PART = "env"


class Scored(NamedTuple):
    samples: Samples
    report: Report
    logged: dict[str, list[float]]
    """What reward functions gave `log_metric`."""
    own: list[dict[str, Any]]
    """For each row's line in the file of completions."""

    def metrics(self, prefix: str, with_lines: bool) -> Metrics:
        metrics = metrics_of(self.report, prefix)
        metrics |= {f"{prefix}/logged/{name}": np.mean(x) for name, x in self.logged.items()}
        if with_lines:
            phase = "eval" if prefix == "eval" else "train"
            metrics[f"{prefix}/completions"] = as_lines(self.report, phase, self.own)
        return metrics


def sample(
    sampler: Sampler,
    partner: ConversationEnv | None,
    variables: Variables,
    rows: Prompts,
    key: Array,
    **options: bool,
) -> tuple[Samples, Exchanges | None]:
    if partner:
        return converse(sampler, partner, variables, rows, key, **options)
    return sampler(variables, rows.prompts, key, **options), None


def sample_and_score(
    sampler: Sampler,
    scorer: Scorer | None,
    variables: Variables,
    rows: Prompts,
    key: Array,
    with_reference: bool = True,
    partner: ConversationEnv | None = None,
    progress: Sequence[int] = (0, 1),
) -> Scored:
    """`progress` is the gradient steps that have been planned before now, and in all."""
    samples, talk = sample(sampler, partner, variables, rows, key, with_reference=with_reference)
    done = samples.completions
    if talk:
        rows = dataclasses.replace(rows, prompts=list(map(_as_given, rows.prompts, talk.prompts)))
    scores, notes = None, Notes(len(rows))
    if scorer:
        tokens = zip(np.asarray(done.tokens), np.asarray(done.written), strict=True)
        each: dict[str, Any] = {"completion_ids": [ids[kept].tolist() for ids, kept in tokens]}
        each |= (
            {"completion_messages": talk.messages, "first_messages": talk.prompts} if talk else {}
        )
        state = types.SimpleNamespace(global_step=progress[0], max_steps=progress[1])
        score = functools.partial(_score, scorer, rows, samples.texts, each, state)
        shared = sampler.mesh and processes.count() > 1
        scores, notes = _in_shares(score, len(rows)) if shared else score(slice(None))
    if partner and partner.pays:
        scores = _with_pay(scores, np.asarray(done.paid).sum(axis=1))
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
        messages=talk.messages if talk else None,
        counts=talk.counts if talk else None,
    )
    own = [
        {"columns": {name: x[row] for name, x in rows.columns.items()} | extras}
        for row, extras in enumerate(notes.extras)
    ]
    return Scored(samples, report, notes.metrics, own)


def _as_given(prompt: Prompt, first: Prompt) -> Prompt:
    """A row's text stays text for the reward, unless an env has put its own in its place."""
    return prompt if first == [{"role": "user", "content": prompt}] else first


def _score(
    scorer: Scorer,
    rows: Prompts,
    texts: list[str],
    each: Mapping[str, Sequence[Any]],
    state: Any,
    share: slice,
) -> tuple[RewardScores, Notes]:
    rows = rows.take(range(len(rows))[share])
    notes = Notes(len(rows))
    optional: dict[str, Any] = {name: values[share] for name, values in each.items()}
    optional |= {
        "trainer_state": state,
        "log_metric": notes.log_metric,
        "log_extra": notes.log_extra,
    }
    return scorer(rows.prompts, texts[share], rows.columns, optional), notes


def _in_shares(score: Any, rows: int) -> tuple[RewardScores, Notes]:
    """Each process scores its own completions, and all get every score."""
    own, share, notes = processes.own_share(rows), None, Notes(0)
    with processes.sharing_failures():
        if range(rows)[own]:
            scores, noted = score(own)
            share = *jax.tree.map(np.ndarray.tolist, scores), noted.metrics, noted.extras
    totals, parts, cuts, logged, extras = zip(*filter(None, processes.gather(share)), strict=True)
    joined = {name: np.concatenate([part[name] for part in parts], dtype="f") for name in parts[0]}
    notes.metrics, notes.extras = all_logged(logged), [x for part in extras for x in part]
    return RewardScores(np.concatenate(totals, dtype="f"), joined, np.concatenate(cuts)), notes


def all_logged(parts: Sequence[Mapping[str, list[float]]]) -> dict[str, list[float]]:
    names = sorted({name for part in parts for name in part})
    return {name: [x for part in parts for x in part.get(name, ())] for name in names}


def _with_pay(scores: RewardScores | None, paid: np.ndarray) -> RewardScores:
    total, parts, truncated = scores or (0, {}, np.zeros(len(paid), bool))
    if ENV_PART in parts:
        raise ValueError(f"The reward has a part {ENV_PART!r}, the name of what the env pays.")
    return RewardScores(
        paid + np.nan_to_num(np.float32(total)), parts | {ENV_PART: paid}, truncated
    )


def evaluation_seed(seed: int) -> int:
    """The same for each evaluation of a run, and not the one that it trains with."""
    return (seed + 2**31) % 2**32
