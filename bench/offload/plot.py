"""Draws results. matplotlib's `Figure` needs no display."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from kvferry.bench.offload.results import LIMIT, OURS, Results, format_number

if TYPE_CHECKING:
    from kvferry.bench.offload.survey import Row

_OURS, _LIMIT, _OTHER = "#1f6fb2", "#c4c4c4", "#e08a2e"


def plot_survey(rows: Sequence["Row"], title: str, path: Path) -> None:
    figure = Figure((13, 4), layout="constrained")
    latency, *rates = figure.subplots(1, 3)
    names, places = [row.tier for row in rows], range(len(rows))
    for place, row in enumerate(rows):
        latency.scatter(
            [ms for _, ms in row.restores], [place] * len(row.restores), color=_OURS, alpha=0.4
        )
    latency.set_yticks(places, [f"{row.tier}\n{row.hit_ratio:.0%} hit" for row in rows])
    latency.set(title="Each restore", xlabel="ms", xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
    for axes, way in zip(rates, ("store", "load"), strict=True):
        limits = [getattr(row, f"{way}_limit_gb_s") for row in rows]
        axes.barh(names, limits, 0.7, color=_LIMIT, label="limit")
        values = [getattr(row, f"{way}_gb_s") or 0 for row in rows]
        axes.bar_label(
            axes.barh(names, values, 0.4, color=_OURS, label="measured"), fmt="%.1f", padding=3
        )
        axes.set(title=f"{way.title()} bandwidth", xlabel="GB/s", ylim=latency.get_ylim())
    figure.legend(*rates[0].get_legend_handles_labels(), loc="outside lower right", ncols=2)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def plot_comparison(results: Results, title: str, path: Path) -> None:
    num_columns = min(3, len(results.figures))
    num_rows = -(-len(results.figures) // num_columns)
    figure = Figure((6 * num_columns, 0.5 + 1.9 * num_rows), layout="constrained")
    for number, (name, measured) in enumerate(results.figures.items(), 1):
        axes = figure.add_subplot(num_rows, num_columns, number)
        for who, values in measured.samples.items():
            median = statistics.median(values)
            color = _LIMIT if who.startswith(LIMIT) else _OTHER
            is_ours = who == OURS or OURS not in measured.samples
            spread = [[median - min(values)], [max(values) - median]]
            bars = axes.barh(who, median, xerr=spread, color=_OURS if is_ours else color)
            axes.bar_label(bars, [format_number(median)], padding=3, fontsize=8)
        better = "higher" if measured.unit.endswith("/s") else "lower"
        axes.set_title(name, fontsize=10)
        axes.set_xlabel(f"{measured.unit}, {better} is better", fontsize=8)
        axes.tick_params(labelsize=8)
        axes.margins(x=0.15)
        axes.invert_yaxis()
    figure.suptitle(title)
    figure.savefig(path, dpi=100)
