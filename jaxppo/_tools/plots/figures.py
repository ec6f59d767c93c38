"""`plot`: learning curves and a health page, drawn without a display."""

import dataclasses
import io
import itertools
import math
import os
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxppo._config.fields import Checked, Limit, setting
from jaxppo._tools.plots.curves import History, find_groups, resample
from jaxppo._tools.sweeps import iqm_and_interval, mean_and_margin
from jaxppo._utils import files
from jaxppo._utils.files import check_local, local_path
from jaxppo._utils.messages import printable, printable_errors, require, shown, suggest

_CURVES = {"episode/return": "Return in training", "eval/return": "Return in evaluation"}
_SUPERVISED_CURVES = {
    "loss/total": "Loss in training",
    "eval/loss": "Held-out loss",
    "train/accuracy": "Accuracy in training",
    "eval/accuracy": "Held-out accuracy",
}
_SUPERVISED_HEALTH = {
    "train/entropy": "Entropy",
    "train/margin": "Margin of chosen over rejected",
    "update/learning_rate": "Learning rate",
    "update/gradient_norm": "Gradient norm before clipping",
}
_HEALTH = {
    "policy/kl": "KL from the rollout's policy",
    "policy/clip_fraction": "Clip fraction",
    "policy/entropy": "Entropy",
    "policy/log_std": "Log-std",
    "value/explained_variance": "Explained variance",
    "update/gradient_norm": "Gradient norm before clipping",
}
_X_COLUMNS = {"steps": "steps", "iterations": "iteration", "seconds": "time/seconds"}
_BAND_TITLES = {
    "mean": "Means over seeds, with 95% confidence bands",
    "iqm": "Interquartile means over seeds, with 95% bootstrap bands",
}
_MAX_SETTINGS = 40  # Ten colours in four styles of line.
_STYLES = ("-", "--", ":", "-.")
_MARK = "Drawn by jaxppo"


@dataclasses.dataclass(frozen=True)
class PlotOptions(Checked):
    labels: tuple[str, ...] = setting(
        (), "A name in the legend for each folder. None given: the folders' names."
    )
    output: str | os.PathLike[str] | None = setting(
        None, "The folder for the pictures. None: the one given, or the current one for several."
    )
    metrics: tuple[str, ...] = setting((), "What the curves show. None given: the returns.")
    x: Literal["steps", "iterations", "seconds"] = setting("steps", "The horizontal axis.")
    points: int = setting(
        100,
        "Points in a curve, each a mean over a bin of x; fewer are smoother.",
        Limit("from 1 to 100,000", lambda x: 0 < x <= 100_000),
    )
    format: Literal["png", "svg", "pdf"] = setting("png", "The kind of file.")
    statistic: Literal["mean", "iqm"] = setting(
        "mean", "Over seeds: the mean, or the interquartile mean with a bootstrap interval."
    )


@printable_errors()
def plot(
    *folders: str | os.PathLike[str],
    labels: Sequence[str] = PlotOptions.labels,
    output: str | os.PathLike[str] | None = PlotOptions.output,
    metrics: Sequence[str] = PlotOptions.metrics,
    x: Literal["steps", "iterations", "seconds"] = PlotOptions.x,
    points: int = PlotOptions.points,
    format: Literal["png", "svg", "pdf"] = PlotOptions.format,
    statistic: Literal["mean", "iqm"] = PlotOptions.statistic,
) -> tuple[Path, Path]:
    """Draws `curves.png` and `health.png`, and returns their paths.

    Runs that differ only in their seed make one line, with the 95% interval of its mean.
    The legend names runs by their folders, and a sweep's members by their settings.

    Args:
        folders: runs, sweeps, or folders that hold some. They may still be training.
        labels: a name in the legend for each folder. Runs with different labels are never averaged.
        output: the folder for the pictures. None: the one given, or the current one for several.
        metrics: what the curves show, if not the returns.
        x: the horizontal axis.
        points: how many points a curve has, each a mean over a bin of x.
        format: the kind of file.
        statistic: "iqm" draws the interquartile mean over seeds, with a bootstrap interval.
    """
    check_local(output, "output")
    options = PlotOptions(labels, output, metrics, x, points, format, statistic)  # type: ignore[arg-type]
    if not folders or not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise ValueError("Give one or more folders, as in plot('runs/a', result.run_dir).")
    if options.labels and len(options.labels) != len(folders):
        raise ValueError(
            f"labels is {shown(list(options.labels))}, but must have one label for each folder, "
            f"so {len(folders)} in all. Repeat a label for the seeds of one setting."
        )
    require("matplotlib", "plots")
    groups = find_groups(folders, options.labels)
    if len(groups) > _MAX_SETTINGS:
        raise ValueError(
            f"These runs have {len(groups)} different settings, and a plot can tell "
            f"{_MAX_SETTINGS} apart. Name the folders of fewer runs."
        )
    pages = _choose_panels(groups, options.metrics)
    folder = local_path(options.output or (folders[0] if len(folders) == 1 else "."), "output")
    if folder.suffix[1:].lower() in ("png", "svg", "pdf") and not folder.is_dir():
        raise ValueError(f"output is {folder}, but must be a folder: there are two pictures.")
    files.check_writable(folder)
    curves, health = (
        _save(draw_page(groups, panels, options), folder / f"{name}.{options.format}")
        for name, panels in pages.items()
    )
    return curves, health


def _choose_panels(
    groups: Mapping[str, list[History]], metrics: Sequence[str]
) -> dict[str, dict[str, str]]:
    """Returns the metrics that each of the two pages shows, with their titles."""
    histories = [history for group in groups.values() for history in group]
    logged = {name for h in histories for name, column in h.items() if np.isfinite(column).any()}
    for name in metrics:
        if name not in logged:
            raise ValueError(f"No run logged {name!r}. {suggest(name, logged)}")

    def available(panels: Mapping[str, str], *always: str) -> dict[str, str]:
        return {name: title for name, title in panels.items() if name in logged or name in always}

    if "train/passes" in logged and not available(_CURVES):
        curves, health = available(_SUPERVISED_CURVES), available(_SUPERVISED_HEALTH)
    else:
        curves = available(_CURVES) or available(_CURVES, "episode/return")
        # Only Gaussian policies have a log-std.
        health = available(_HEALTH, *_HEALTH.keys() - {"policy/log_std"})
    return {"curves": {name: name for name in metrics} or curves, "health": health}


def _save(page: Any, wanted: Path) -> Path:
    """Saves a figure over an earlier plot, or under another name if a user's file has this one."""
    kind, picture = wanted.suffix[1:], io.BytesIO()
    metadata = {"Subject" if kind == "pdf" else "Description": _MARK}
    page.savefig(picture, format=kind, dpi=120, metadata=metadata)
    for path in itertools.chain([wanted], files.other_names(wanted)):
        if not os.path.lexists(path) or (path.is_file() and _MARK.encode() in path.read_bytes()):
            break
    if path != wanted:
        warnings.warn(f"{wanted} lacks jaxppo's mark, so the plot is {path.name}.", stacklevel=5)
    files.replace(path, picture.getvalue())
    return path


def draw_page(
    groups: Mapping[str, list[History]], panels: Mapping[str, str], options: PlotOptions
) -> Any:
    """Returns a figure with a panel for each metric. It avoids pyplot, which wants a display."""
    from matplotlib import figure, lines

    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    width, height = (4.6 * columns, 3.3 * rows) if columns == 3 else (4 + 4 * columns, 4.5 * rows)
    names = [
        textwrap.fill(printable(name)[:400], int(width * 10))
        + (f"  ({len(group)} seeds)" if len(group) > 1 else "")
        for name, group in groups.items()
    ]
    legend_columns = int(np.clip(width * 12 // (max(map(len, names)) + 10), 1, len(names)))
    legend_height = (
        0.24 * math.ceil(sum(name.count("\n") + 1 for name in names) / legend_columns) + 0.3
    )
    page = figure.Figure((width, height + legend_height), layout="constrained")
    styles: list[Any] = [
        {"color": f"C{i % 10}", "linestyle": _STYLES[i // 10]} for i in range(len(groups))
    ]
    for index, (metric, title) in enumerate(panels.items(), 1):
        axes = page.add_subplot(rows, columns, index)
        axes.set_title(printable(title), parse_math=False)
        _draw_panel(axes, list(zip(groups.values(), styles, strict=True)), metric, options)
    banded = any(len(group) > 1 for group in groups.values())
    legend = page.legend(
        [lines.Line2D([], [], **style) for style in styles],
        [""] * len(names),  # Older Matplotlibs drop a label that begins with an underscore.
        loc="outside lower center",
        ncols=legend_columns,
        frameon=False,
        title=_BAND_TITLES[options.statistic] if banded else None,
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
    return page


def _draw_panel(
    axes: Any, groups: list[tuple[list[History], dict[str, str]]], metric: str, options: PlotOptions
) -> None:
    from matplotlib import ticker

    bands: list[Any] = []
    for histories, style in groups:
        xs, runs = resample(histories, metric, _X_COLUMNS[options.x], options.points)
        if xs.size:
            if options.statistic == "iqm":
                centre, *band = iqm_and_interval(runs)
            else:
                centre, margin = mean_and_margin(runs)
                band = [np.subtract(centre, margin), np.add(centre, margin)]
            axes.plot(xs, centre, marker="." if xs.size < 25 else None, **style)
            for extreme in (np.nanmin(runs), np.nanmax(runs)):
                axes.update_datalim([(xs[0], extreme)])
            bands.append((xs, *band, style["color"]))
    if not bands:
        axes.text(0.5, 0.5, "not logged", ha="center", color="gray", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    # The runs set the range: over two or three seeds, a band can be many times as wide.
    axes.autoscale_view()
    low, high = axes.get_ylim()
    if metric == "value/explained_variance" and high > -1:
        low, high = max(low, -1.05), min(high, 1.05)
    axes.set_ylim(low, high)
    for *band, color in bands:
        axes.fill_between(*band, color=color, alpha=0.18, linewidth=0)
    axes.set_xlabel(options.x)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
