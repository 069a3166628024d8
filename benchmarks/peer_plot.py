"""Plots the results of peers.py: a row for each contender, a panel for each fault, and one panel for the pauses."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from peer_report import FAULTS, PAUSES, Results, spread

_OURS, _THEIRS, _KILLED = "#0b6bcb", "#555555", "#c62828"


def _times(axes: Axes, results: Results, fault: str) -> None:
    for row, contender in enumerate(results.labels):
        if not (cell := results.cell(contender, fault)):
            continue
        cap_s, colour = cell[0].cap_s, _OURS if contender.startswith("meshdog") else _THEIRS
        least, median, most = (min(seconds, cap_s) for seconds in spread([run.seconds for run in cell]))
        capped = median == cap_s
        axes.plot([least, most], [row, row], "-" if least == cap_s else "|-", color=colour)
        axes.plot(median, row, ">" if capped else "o", color=colour, markerfacecolor="white" if capped else colour)
        text = f"over {cap_s:g}" if capped else f"{median:.2f}"
        axes.annotate(text, (median, row), (0, 6), textcoords="offset points", ha="center", fontsize=8, color=colour)
    faults = [run for run in results.outcomes if run.fault in FAULTS]
    axes.set_xscale("log")
    axes.set_xlim(min(run.seconds or run.cap_s for run in faults) / 2, max(run.cap_s for run in faults) * 2.5)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_xlabel("seconds")
    axes.set_title(FAULTS[fault].replace(", ", ",\n"), fontsize=10)


def _pauses(axes: Axes, results: Results) -> None:
    pauses = results.rows(PAUSES)
    for column, pause in enumerate(pauses):
        for row, contender in enumerate(results.labels):
            if cell := results.cell(contender, pause):
                killed = sum(not run.finished for run in cell)
                text = "finishes" if not killed else "killed" if killed == len(cell) else f"killed {killed}/{len(cell)}"
                if any(run.seconds is None and not run.finished for run in cell):
                    text = "cut off"
                style = {"color": _KILLED, "weight": "bold"} if killed else {"color": _THEIRS}
                axes.text(column, row, text, ha="center", va="center", fontsize=9, **style)
    axes.set_xticks(range(len(pauses)), [label.replace(", ", ",\n") for label in pauses.values()], fontsize=8)
    axes.set_xlim(-0.5, len(pauses) - 0.5)
    axes.set_title("A healthy 10 s pause", fontsize=10)


def plot(results: Results, path: str) -> None:
    faults, pauses = results.rows(FAULTS), results.rows(PAUSES)
    widths = [1.0] * len(faults) + ([1.15] if pauses else [])
    figure = Figure(figsize=(2.6 + 2.1 * sum(widths), 1.7 + 0.42 * len(results.labels)), layout="constrained")
    (panels,) = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)
    for axes, fault in zip(panels, faults, strict=False):
        _times(axes, results, fault)
    if pauses:
        _pauses(panels[-1], results)
    for axes in panels:
        axes.tick_params(axis="y", length=0)
        for row in range(0, len(results.labels), 2):
            axes.axhspan(row - 0.6, row + 0.4, color="#f4f4f4", zorder=0)
    panels[0].set_yticks(range(len(results.labels)), results.labels.values())
    panels[0].set_ylim(len(results.labels) - 0.6, -0.6)
    figure.suptitle("From a fault until all ranks are gone: median and range (▷ still running when cut off)")
    figure.savefig(path, dpi=110)
