"""Samples completions and scores them: the first half of a rollout, and all of an evaluation."""

import dataclasses

import jax
import numpy as np

from jaxppo._devices import processes
from jaxppo.lm.data import Prompt, Prompts
from jaxppo.lm.models import Sampler, Samples, show
from jaxppo.lm.rewards import RewardScores, Scorer
from jaxppo.types import Array, Metrics, Variables


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Completions and how they fared. Each list and array has one entry for each completion."""

    prompts: list[Prompt]
    completions: list[str]
    returns: np.ndarray | None
    """The reward as it was given, before any penalty or scaling; None without a reward."""
    parts: dict[str, np.ndarray]
    """Each part of the reward, before weighting."""
    kl: np.ndarray
    """The log-prob less the reference's, in nats. Its mean estimates the KL of a completion."""
    lengths: np.ndarray
    """In tokens, the stop token included."""
    finished: np.ndarray
    """Whether a stop token came before the length limit."""
    truncated_prompts: np.ndarray
    """Whether the policy saw only the prompt's end."""
    truncated_reward_inputs: np.ndarray
    """Whether a reward model saw only the end of prompt and completion."""

    @property
    def mean_return(self) -> float | None:
        return None if self.returns is None else float(self.returns.mean())

    @property
    def mean_kl(self) -> float:
        return float(self.kl.mean())

    @property
    def mean_length(self) -> float:
        return float(self.lengths.mean())

    def __repr__(self) -> str:
        score = "" if self.returns is None else f"return {self.mean_return:.3f}, "
        counts = {
            "unfinished": ~self.finished,
            "with a cut prompt": self.truncated_prompts,
            "cut for a reward model": self.truncated_reward_inputs,
        }
        notes = "".join(f", {rows.sum()} {what}" for what, rows in counts.items() if rows.any())
        return (
            f"{score}KL {self.mean_kl:.2f}, length {self.mean_length:.1f}, over "
            f"{len(self.prompts)} completions{notes}\n"
            + show(self.prompts, self.completions, self.returns)
        )


def sample_and_score(
    sampler: Sampler,
    scorer: Scorer | None,
    variables: Variables,
    rows: Prompts,
    key: Array,
    with_reference: bool = True,
) -> tuple[Samples, Report]:
    samples = sampler(variables, rows.prompts, key, with_reference=with_reference)
    score = _score_in_shares if sampler.mesh and processes.count() > 1 else _score
    scores = score(scorer, rows, samples.texts) if scorer else None
    done = samples.completions
    reference = np.asarray(done.reference_log_prob) if with_reference else np.float32("nan")
    return samples, Report(
        prompts=rows.prompts,
        completions=samples.texts,
        returns=scores.total if scores else None,
        parts=scores.parts if scores else {},
        kl=np.where(done.mask, done.log_prob - reference, 0).sum(axis=1),
        lengths=np.sum(done.mask, axis=1),
        finished=np.asarray(done.finished),
        truncated_prompts=samples.truncated,
        truncated_reward_inputs=scores.truncated if scores else np.zeros(len(rows), bool),
    )


def _score(scorer: Scorer, rows: Prompts, texts: list[str]) -> RewardScores:
    return scorer(rows.prompts, texts, rows.columns)


def _score_in_shares(scorer: Scorer, rows: Prompts, texts: list[str]) -> RewardScores:
    """Each process scores its own completions, and all get every score."""
    own, share = processes.own_share(len(rows)), None
    with processes.sharing_failures():
        if texts[own]:
            scores = _score(scorer, rows.take(range(len(rows))[own]), texts[own])
            share = jax.tree.map(np.ndarray.tolist, scores)
    totals, parts, cuts = zip(*filter(None, processes.gather(share)), strict=True)
    joined = {name: np.concatenate([part[name] for part in parts], dtype="f") for name in parts[0]}
    return RewardScores(np.concatenate(totals, dtype="f"), joined, np.concatenate(cuts))


def metrics_of(report: Report, prefix: str) -> Metrics:
    """A rollout's or an evaluation's metrics, which differ only in their prefix."""
    metrics = {
        "return": report.mean_return,
        "kl": report.mean_kl,
        "length": report.mean_length,
        "count": len(report.prompts),
        "unfinished": int((~report.finished).sum()),
        "truncated_prompts": int(report.truncated_prompts.sum()),
        "truncated_reward_inputs": int(report.truncated_reward_inputs.sum()),
        **{f"reward/{name}": float(part.mean()) for name, part in report.parts.items()},
        "samples": show(report.prompts, report.completions, report.returns),
    }
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def evaluation_seed(seed: int) -> int:
    """The same for each evaluation of a run, and not the one that it trains with."""
    return (seed + 2**31) % 2**32
