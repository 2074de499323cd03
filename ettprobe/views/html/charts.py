"""The Report's series as Plotly figures. The page's script adds the theme and the zoom."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from ettprobe.ledger.report import Report
from ettprobe.ledger.report.detail import Band, Detail, Line, RankMap, Rollback, Slices
from ettprobe.views.html.text import label
from ettprobe.views.palette import CATEGORY_COLOURS as COLOURS
from ettprobe.words import duration, percent

Spec = dict[str, Any]

GREY = COLOURS["other"]
OUTCOME_COLOURS = {
    "finished": COLOURS["productive"],
    "running": COLOURS["init"],
    "failed": COLOURS["lost"],
}
RANK_COLOURS = {"data_wait": COLOURS["data_wait"], "phases": GREY, "compute": COLOURS["productive"]}
NARROWEST_SCALE = 0.05  # of a heat map, so that a trifle looks like one
MOST_ATTEMPTS = 1000
FEW_POINTS = 60  # so few get a marker each
READINGS = {  # scale, format, suffix
    "utilization_ratio": (1.0, ".0%", ""),
    "power_watts": (1.0, ".0f", " W"),
    "memory_used_bytes": (2.0**-30, ".3~r", " GiB"),
    "temperature_celsius": (1.0, ".3~r", " °C"),
}


def charts(report: Report, detail: Detail) -> dict[str, Spec]:
    """Those for which there is something to draw."""
    found = {}
    if detail.slices.phases:
        found["timeline"] = _timeline(report, detail)
    if detail.step_seconds:
        found["progress"], found["step_time"] = _progress(detail), _step_time(detail)
    if detail.mfu:
        found["mfu"] = _rate(detail.mfu, "MFU", ".3~p")
    elif detail.flops_per_second:
        found["flops"] = _rate(detail.flops_per_second, "model FLOP/s", ".3~s")
    for name, ranks in detail.rank_maps.items():
        if any(share for row in ranks.shares for share in row):
            found[f"ranks_{name}"] = _rank_map(ranks, RANK_COLOURS[name])
    for name, band in detail.gpu_readings.items():
        found[f"gpu_{name}"] = _band(band, *READINGS[name])
    return found


def extent(detail: Detail) -> list[float]:
    return [detail.slices.edges[0], detail.slices.edges[-1]]


def _timeline(report: Report, detail: Detail) -> Spec:
    slices = detail.slices
    x = _times(slices.edges)
    stacked = sorted(slices.seconds.items(), key=lambda item: item[0] not in ("productive", "lost"))
    area: Spec = {"x": x, "mode": "lines", "stackgroup": "all", "groupnorm": "fraction"}
    area |= {"line": {"width": 0, "shape": "hv"}, "hoverinfo": "skip"}
    data = [
        {**area, "name": name, "y": _short([*seconds, seconds[-1]]), "fillcolor": COLOURS[name]}
        for name, seconds in stacked
    ]
    # The nearest of these points is always one of the slice under the pointer.
    inner = [t for a, b in pairwise(x) for t in (a + (b - a) / 1e4, b - (b - a) / 1e4)]
    hovers = [text for text in _slice_texts(slices) for _ in range(2)]
    hover = {"x": _times(inner, 7), "y": [0.5] * len(inner), "text": hovers, "hoverinfo": "text"}
    data += [{**hover, "mode": "lines", "line": {"width": 0}}, _attempts(report, detail)]
    layout = {
        "yaxis": {"domain": [0, 0.78], "range": [0, 1], "tickformat": ".0%", "dtick": 0.5},
        "yaxis2": {"domain": [0.83, 1], "fixedrange": True, "showgrid": False, "type": "category"},
        "bargap": 0.1,
    }
    return {"data": data, "layout": layout, "timed": True}


def _slice_texts(slices: Slices) -> Iterator[str]:
    for index, phase in enumerate(slices.phases):
        parts = sorted(((one[index], name) for name, one in slices.seconds.items()), reverse=True)
        lines = [f"{name} {duration(seconds)}" for seconds, name in parts[:4] if seconds > 5e-6]
        yield "<br>".join([f"<b>{label(phase)}</b>", *lines] if phase else lines)


def _attempts(report: Report, detail: Detail) -> Spec:
    every = enumerate(zip(report.attempts, detail.attempts, strict=True))
    shown = sorted(every, key=lambda item: -item[1][0].seconds)[:MOST_ATTEMPTS]
    causes = {failure.attempt: f": {label(failure.cause)}" for failure in report.failures}
    names = [f"{index} · {one.outcome}{causes.get(index, '')}" for index, (one, _) in shown]
    colours = [OUTCOME_COLOURS.get(one.outcome, GREY) for _, (one, _) in shown]
    return {
        "type": "bar",
        "orientation": "h",
        "yaxis": "y2",
        "y": ["attempt"] * len(shown),
        "base": _times(start for _, (_, (start, _)) in shown),
        "x": _times(one.seconds for _, (one, _) in shown),
        "text": names[:40],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
        "hovertext": [
            f"attempt {name}<br>{duration(one.seconds)}"
            for name, (_, (one, _)) in zip(names, shown, strict=True)
        ],
        "hoverinfo": "text",
        "marker": {
            "color": [_faint(colour, 0.2) for colour in colours],
            "line": {"color": colours, "width": 1},
        },
    }


def _progress(detail: Detail) -> Spec:
    progress = detail.progress
    hover = "step %{y:,}"
    backs = [
        Line([one.stopped, one.resumed, one.resumed], [one.reached, one.reached, one.to])
        for one in progress.rollbacks
    ]
    data = [
        _trace(backs, "restart", GREY, "", steps=True) | {"hoverinfo": "skip"},
        _trace(progress.lost, "lost", COLOURS["lost"], hover, steps=True),
        _trace(progress.kept, "kept", COLOURS["productive"], hover, steps=True),
        _trace([progress.checkpoints], "checkpoint", COLOURS["checkpoint_save"], hover, steps=True),
    ]
    data[0]["line"] |= {"dash": "dot", "width": 1.5}
    size = 8 if len(progress.checkpoints.times) <= FEW_POINTS else 4
    data[-1] |= {"mode": "markers", "marker": {"size": size, "symbol": "diamond"}}
    for trace in data[1:3]:
        trace["line"]["width"] = 2.5
    data.append(_rollbacks([one for one in progress.rollbacks if one.to < one.reached]))
    axis = {"tickformat": "~s", "hoverformat": ",", "rangemode": "tozero"}
    return {"data": data, "layout": {"yaxis": axis}, "timed": True, "counts": True}


def _rollbacks(rollbacks: list[Rollback]) -> Spec:
    """A mark for each, as a few steps among a million make no visible drop."""
    size = 10 if len(rollbacks) <= FEW_POINTS else 5
    return {
        "x": _times(one.resumed for one in rollbacks),
        "y": [one.to for one in rollbacks],
        "text": [f"back from step {one.reached:,} to {one.to:,}" for one in rollbacks],
        "hoverinfo": "text",
        "mode": "markers",
        "marker": {"size": size, "symbol": "triangle-down", "color": COLOURS["lost"]},
    }


def _step_time(detail: Detail) -> Spec:
    hover = "%{y:.3~s}s in step %{customdata:,}"
    data = [
        _trace(detail.step_to_step, "since the step before", GREY, hover),
        _trace(detail.step_seconds, "own time", COLOURS["productive"], hover),
    ]
    values = sorted(value for line in detail.step_to_step for value in line.values)
    axis: Spec = {"tickformat": "~s", "ticksuffix": "s", "rangemode": "tozero"}
    if values[-1] > 8 * values[len(values) // 2] > 0:  # or the spikes flatten all else
        digits = (1, 2, 5) if values[-1] < 300 * values[0] else (1,)
        ticks = [digit * 10.0**power for power in range(-6, 7) for digit in digits]
        axis = {"type": "log", "tickvals": ticks, "ticktext": [_seconds(tick) for tick in ticks]}
    return {"data": data, "layout": {"yaxis": axis}, "timed": True}


def _rate(lines: list[Line], name: str, form: str) -> Spec:
    hover = f"%{{y:{form}}} in step %{{customdata:,}}"
    axis = {"tickformat": form, "rangemode": "tozero"}
    data = [_trace(lines, name, COLOURS["productive"], hover)]
    return {"data": data, "layout": {"yaxis": axis}, "timed": True}


def _trace(lines: list[Line], name: str, colour: str, hover: str, *, steps: bool = False) -> Spec:
    def joined(part: Callable[[Line], Sequence[float | None]]) -> list[float | None]:
        return [value for line in lines for value in (*part(line), None)]

    few = not steps and sum(len(line.times) for line in lines) <= max(FEW_POINTS, 2 * len(lines))
    trace = {
        "name": name,
        "x": joined(lambda line: _times(line.times)),
        "y": joined(lambda line: line.steps if steps else _short(line.values)),
        "mode": "lines+markers" if few else "lines",
        "line": {"color": colour, "width": 1.5, "shape": "linear" if steps else "vh"},
        "cliponaxis": False,
        "hovertemplate": hover and f"{name}: {hover}<extra></extra>",
    }
    return trace if steps else {**trace, "customdata": joined(lambda line: line.steps)}


def _rank_map(ranks: RankMap, colour: str) -> Spec:
    shares = [share for row in ranks.shares for share in row if share is not None]
    top = max(*shares, NARROWEST_SCALE)
    bottom = min(*shares, top - NARROWEST_SCALE)
    names = [f"rank {low}" if low == high else f"{low}-{high}" for low, high in ranks.ranks]
    scale = {"tickvals": [bottom, top], "ticktext": [percent(bottom), percent(top)]}
    heat = {
        "type": "heatmap",
        "x": ranks.step_edges,
        "y": names,
        "z": [[share and round(share, 4) for share in row] for row in ranks.shares],
        "customdata": ranks.worst,
        "hovertemplate": "rank %{customdata}: %{z:.1%} near step %{x:,.0f}<extra></extra>",
        "hoverongaps": False,
        "zmin": bottom,
        "zmax": top,
        "ygap": 2 if len(names) <= 16 else 0,
        "colorscale": [[0, _faint(colour, 0.07)], [1, colour]],
        "colorbar": {"thickness": 8, "outlinewidth": 0, "xpad": 6, "ypad": 4, **scale},
    }
    steps: Spec = {"tickprefix": "step ", "showtickprefix": "first"}
    steps |= {"dtick": 1} if ranks.step_edges[-1] < 6 else {}
    layout = {
        "xaxis": {"tickformat": "~s", "showgrid": False, "fixedrange": False, **steps},
        "yaxis": {"type": "category", "autorange": "reversed", "showgrid": False, "nticks": 9},
        "hovermode": "closest",
    }
    height = min(max(40 + 26 * len(names), 96), 340)
    return {"data": [heat], "layout": layout, "height": height}


def _band(band: Band, scale: float, form: str, suffix: str) -> Spec:
    x, colour = _times(band.times), COLOURS["init"]

    def trace(name: str, values: list[float | None], width: float) -> Spec:
        return {
            "name": name,
            "x": x,
            "y": [value and float(f"{value * scale:.4g}") for value in values],
            "mode": "lines",
            "line": {"color": colour, "width": width},
            "hovertemplate": f"{name}: %{{y:{form}}}{suffix}<extra></extra>",
        }

    data = [trace("lowest", band.low, 0), trace("highest", band.high, 0.5)]
    data[1] |= {"fill": "tonexty", "fillcolor": _faint(colour, 0.2)}
    axis = {"tickformat": form, "ticksuffix": suffix, "rangemode": "tozero", "nticks": 5}
    return {
        "data": [*data, trace("mean", band.mean, 1.5)],
        "layout": {"yaxis": axis},
        "timed": True,
    }


def _seconds(tick: float) -> str:
    return f"{tick:,.0f}s" if tick >= 1 else f"{tick * 1000:g}ms"


def _times(times: Iterable[float], digits: int = 5) -> list[float]:
    return [round(time, digits) for time in times]


def _short(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


def _faint(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"
