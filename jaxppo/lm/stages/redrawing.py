"""DAPO's dynamic sampling (Yu et al. 2025, arXiv:2503.14476): groups of equal scores give way."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxppo.lm.models import Samples
from jaxppo.lm.stages.evaluation import Scored, all_logged
from jaxppo.lm.stages.report import Report


def have_spread(report: Report) -> np.ndarray:
    """For each group, whether two of its scores differ."""
    assert report.returns is not None
    scores = report.returns.reshape(-1, report.samples)
    return np.fmax.reduce(scores, axis=1) > np.fmin.reduce(scores, axis=1)


def chosen_rows(report: Report, groups: int) -> np.ndarray:
    """Those of the first groups with spread. If they are too few, the first others fill in."""
    chosen = np.sort(np.argsort(~have_spread(report), kind="stable")[:groups])
    return (chosen[:, None] * report.samples + np.arange(report.samples)).ravel()


def joined(batches: Sequence[Scored]) -> Scored:
    if len(batches) == 1:
        return batches[0]
    samples, reports, logged, own = zip(*batches, strict=True)
    width = max(x.context["mask"].shape[1] for x in samples)
    contexts = [
        {name: np.pad(x, [(0, 0), (width - x.shape[1], 0)]) for name, x in part.context.items()}
        for part in samples
    ]
    tokens = np.array([part.completions.mask.sum() for part in samples])
    share = tokens.sum() / (tokens / [part.real_share for part in samples]).sum()
    _, done, texts, truncated, _ = zip(*samples, strict=True)
    whole = Samples(_join(contexts), _join(done), _join(texts), _join(truncated), share)
    names = [field.name for field in dataclasses.fields(Report) if field.name != "samples"]
    fields = {name: _join([getattr(x, name) for x in reports]) for name in names}
    return Scored(whole, dataclasses.replace(reports[0], **fields), all_logged(logged), _join(own))


def _join(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], list):
        return [x for part in parts for x in part]
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
