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
from jaxppo._utils.messages import printable, printable_errors, require, suggest

_CURVES = {"episode/return": "Return in training", "eval/return": "Return in evaluation"}
_SUPERVISED_CURVES = {
    "loss/total": "Loss in training",
    "eval/loss": "Held-out loss",
    "train/accuracy": "Accuracy in training",
    "eval/accuracy": "Held-out accuracy",
}
_SUPERVISED_HEALTH = {
    "train/entropy": "Entropy",
    "train/margin": "Chosen less rejected",
    "update/learning_rate": "Learning rate",
    "update/gradient_norm": "Gradient norm before clipping",
}
_HEALTH = {
    "policy/kl": "KL to the policy that collected",
    "policy/clip_fraction": "Clip fraction",
    "policy/entropy": "Entropy",
    "policy/log_std": "Log-std",
    "value/explained_variance": "Explained variance",
    "update/gradient_norm": "Gradient norm before clipping",
}
_X_COLUMNS = {"steps": "steps", "iterations": "iteration", "seconds": "time/seconds"}
_LEGENDS = {
    "mean": "Means over seeds, with 95% confidence bands",
    "iqm": "Interquartile means over seeds, with 95% bootstrap bands",
}
_MAX_SETTINGS = 40  # Ten colours in four styles of line.
_STYLES = ("-", "--", ":", "-.")
_MARK = "Drawn by jaxppo"
# Signs of an older release's unmarked plot: Matplotlib's name, and in a PNG 120 dots an inch.
_MATPLOTLIB, _PNG_SCALE = b"Matplotlib", b"pHYs\0\0\x12\x74"


@dataclasses.dataclass(frozen=True)
class PlotOptions(Checked):
    output: str | os.PathLike[str] | None = setting(
        None, "The folder for the pictures. None: the one given, or the current one for several."
    )
    metrics: tuple[str, ...] = setting((), "What the curves show. None given: the returns.")
    x: Literal["steps", "iterations", "seconds"] = setting("steps", "The horizontal axis.")
    points: int = setting(
        100,
        "Points in a curve, each a mean over its stretch; fewer are smoother.",
        Limit("from 1 to 100,000", lambda x: 0 < x <= 100_000),
    )
    format: Literal["png", "svg", "pdf"] = setting("png", "The kind of file.")
    statistic: Literal["mean", "iqm"] = setting(
        "mean", "Over seeds: the mean, or the interquartile mean with a bootstrap interval."
    )


@printable_errors()
def plot(
    *folders: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = PlotOptions.output,
    metrics: Sequence[str] = PlotOptions.metrics,
    x: Literal["steps", "iterations", "seconds"] = PlotOptions.x,
    points: int = PlotOptions.points,
    format: Literal["png", "svg", "pdf"] = PlotOptions.format,
    statistic: Literal["mean", "iqm"] = PlotOptions.statistic,
) -> tuple[Path, Path]:
    """Draws `curves.png` and `health.png`, and returns their paths.

    Runs that differ only in their seed make one line, with the 95% interval of its mean.

    Args:
        folders: runs, sweeps, or folders that hold some. They may still be training.
        output: the folder for the pictures. None: the one given, or the current one for several.
        metrics: what the curves show, if not the returns.
        x: the horizontal axis.
        points: how many points a curve has, each a mean over its stretch.
        format: the kind of file.
        statistic: "iqm" draws the interquartile mean over seeds, with a bootstrap interval.
    """
    check_local(output, "output")
    options = PlotOptions(output, metrics, x, points, format, statistic)  # type: ignore[arg-type]
    if not folders or not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise ValueError("Give one or more folders, as in plot('runs/a', result.run_dir).")
    require("matplotlib", "plots")
    groups = find_groups(folders)
    if len(groups) > _MAX_SETTINGS:
        raise ValueError(
            f"These runs have {len(groups)} different settings, and a plot can tell "
            f"{_MAX_SETTINGS} apart. Name the folders of fewer runs."
        )
    histories = [history for group in groups.values() for history in group]
    logged = {name for h in histories for name, column in h.items() if np.isfinite(column).any()}
    for name in options.metrics:
        if name not in logged:
            raise ValueError(f"No run logged {name!r}. {suggest(name, logged)}")
    returns = {name: title for name, title in _CURVES.items() if name in logged}
    pages = {
        "curves": {name: name for name in options.metrics}
        or returns
        or {"episode/return": _CURVES["episode/return"]},
        # Only Gaussian policies have a log-std.
        "health": {
            n: title for n, title in _HEALTH.items() if n in logged or n != "policy/log_std"
        },
    }
    if not returns and "train/passes" in logged:
        curves_shown, pages["health"] = (
            {name: title for name, title in panels.items() if name in logged}
            for panels in (_SUPERVISED_CURVES, _SUPERVISED_HEALTH)
        )
        pages["curves"] = pages["curves"] if options.metrics else curves_shown
    folder = local_path(options.output or (folders[0] if len(folders) == 1 else "."), "output")
    if folder.suffix[1:].lower() in ("png", "svg", "pdf") and not folder.is_dir():
        raise ValueError(f"output is {folder}, but must be a folder: there are two pictures.")
    files.check_writable(folder)
    curves, health = (
        _save(draw_page(groups, panels, options), folder / f"{name}.{options.format}")
        for name, panels in pages.items()
    )
    return curves, health


def _save(page: Any, wanted: Path) -> Path:
    """Replaces an earlier plot. Beside a user's own file, it takes another name."""
    kind, picture = wanted.suffix[1:], io.BytesIO()
    metadata = {"Subject" if kind == "pdf" else "Description": _MARK}
    page.savefig(picture, format=kind, dpi=120, metadata=metadata)
    for path in itertools.chain([wanted], files.other_names(wanted)):
        content = path.read_bytes() if path.is_file() else b""
        if not os.path.lexists(path) or _MARK.encode() in content:
            break
        if path == wanted and _MATPLOTLIB in content and (kind != "png" or _PNG_SCALE in content):
            files.set_aside(path)
            break
    if path != wanted:
        warnings.warn(f"jaxppo did not draw {wanted}, so the plot is {path.name}.", stacklevel=5)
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
    across = int(np.clip(width * 12 // (max(map(len, names)) + 10), 1, len(names)))
    legend_height = 0.24 * math.ceil(sum(name.count("\n") + 1 for name in names) / across) + 0.3
    page = figure.Figure((width, height + legend_height), layout="constrained")
    styles: list[Any] = [
        {"color": f"C{i % 10}", "linestyle": _STYLES[i // 10]} for i in range(len(groups))
    ]
    for place, (metric, title) in enumerate(panels.items(), 1):
        axes = page.add_subplot(rows, columns, place)
        axes.set_title(printable(title), parse_math=False)
        _draw_panel(axes, list(zip(groups.values(), styles, strict=True)), metric, options)
    banded = any(len(group) > 1 for group in groups.values())
    legend = page.legend(
        [lines.Line2D([], [], **style) for style in styles],
        names,
        loc="outside lower center",
        ncols=across,
        frameon=False,
        title=_LEGENDS[options.statistic] if banded else None,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return page


def _draw_panel(
    axes: Any, groups: list[tuple[list[History], dict[str, str]]], metric: str, options: PlotOptions
) -> None:
    from matplotlib import ticker

    bands: list[Any] = []
    for histories, style in groups:
        places, runs = resample(histories, metric, _X_COLUMNS[options.x], options.points)
        if places.size:
            if options.statistic == "iqm":
                centre, *band = iqm_and_interval(runs)
            else:
                centre, margin = mean_and_margin(runs)
                band = [np.subtract(centre, margin), np.add(centre, margin)]
            axes.plot(places, centre, marker="." if places.size < 25 else None, **style)
            for extreme in (np.nanmin(runs), np.nanmax(runs)):
                axes.update_datalim([(places[0], extreme)])
            bands.append((places, *band, style["color"]))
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
