"""The page's headline figures, each with its formula and where its inputs come from."""

from collections.abc import Iterator
from typing import NamedTuple

from ettprobe import words
from ettprobe.ledger.money import Costs
from ettprobe.ledger.report import Report
from ettprobe.views import phrases
from ettprobe.views.html.text import number
from ettprobe.words import duration, percent, scaled, watt_hours

MEANINGS = {
    "productive": "Steps whose result was kept",
    "launch": "Interpreter start and imports",
    "downtime": "Between attempts",
    "stall": "Hangs",
    "init": "Set-up, until training runs at speed",
    "compile": "torch.compile, and recompiles",
    "data_wait": "Waiting for training batches",
    "checkpoint_save": "Blocked by saving",
    "checkpoint_load": "Restoring",
    "eval": "Validation",
    "lost": "Steps that were rolled back",
    "shutdown": "After the last step",
    "other": "Anything else",
}
_CLOCKS, _UNTRAINED = "process clocks", "needs a step"


class Figure(NamedTuple):
    key: str  # where `--json` has it
    name: str
    value: str
    formula: str
    source: str
    note: str = ""
    ratio: float | None = None


def layers(report: Report) -> list[Figure]:
    """ETT, and then the goodput layers and their product."""
    steps, goodput = _source(report, "steps"), report.goodput
    queue = f"{percent(report.ett_without_queue)} without the queue" * ("queue" in report.phases)
    flops = _mfu_source(report)

    def ratio(key: str, name: str, value: float | None, *about: str) -> Figure:
        return Figure(key, name, percent(value), *about)._replace(ratio=value)  # type: ignore[arg-type]

    bound = phrases.mfu(report).replace(percent(goodput.model), "").strip()  # what qualifies it
    return [
        ratio("ett", "Effective training time", report.ett, "productive / wall time", steps, queue),
        ratio(
            "goodput.infra",
            "Infra goodput",
            goodput.infra,
            "1 - (launch + downtime + stall) / wall",
            _CLOCKS if goodput.infra is not None else _UNTRAINED,
        ),
        ratio(
            "goodput.framework",
            "Framework goodput",
            goodput.framework,
            "productive / (wall - infra time)",
            steps if report.ett is not None else _UNTRAINED,
        ),
        ratio(
            "goodput.model",
            "Model goodput (MFU)",
            goodput.model,
            "model FLOPs / (productive \N{MULTIPLICATION SIGN} peak)",
            flops,
            bound,
        ),
        ratio(
            "goodput.training",
            "Training goodput",
            goodput.training,
            "the product of the three layers",
            "the figures beside it" if goodput.training is not None else "needs all three",
        ),
    ]


def tiles(report: Report, costs: Costs | None) -> Iterator[Figure]:
    yield from _times(report)
    yield from _work(report)
    if hours := report.gpu_hours:
        total, used = number(sum(hours.values())), f"{number(hours['productive'])} productive"
        yield Figure("gpu_hours", "GPU-hours", total, "time held, over all GPUs", "the ranks", used)
    if energy := report.energy_joules:
        total, used = (
            watt_hours(sum(filter(None, energy.values()))),
            watt_hours(energy["productive"]),
        )
        yield Figure(
            "energy_joules", "Energy", total, "over all GPUs", "NVML", f"{used} productive"
        )
    if costs is not None:
        formula = f"{costs.unit}s at {costs.price:g} each"
        wasted = f"{words.money(costs.unproductive)} not productive"
        yield Figure("cost", "Cost", words.money(costs.total), formula, "--gpu-hour-price", wasted)


def largest_first(seconds: dict[str, float]) -> dict[str, float]:
    """After `productive`, so that the largest loss is the second."""
    return dict(sorted(seconds.items(), key=lambda item: (item[0] != "productive", -item[1])))


def _times(report: Report) -> Iterator[Figure]:
    steps, recoveries = _source(report, "steps"), report.time_to_recover_seconds
    wall, until = duration(report.wall_seconds), "now" if report.state == "running" else "the end"
    formula = "the window" if report.window else f"first start to {until}"
    yield Figure("wall_seconds", "Wall time", wall, formula, _CLOCKS)
    start = duration(report.time_to_start_seconds)
    source = _UNTRAINED if report.time_to_start_seconds is None else _CLOCKS
    yield Figure("time_to_start_seconds", "Time to start", start, "first start to training", source)
    if recoveries:
        several = f"latest of {len(recoveries):,}; longest {duration(max(recoveries))}"
        about = "last step to training again", _CLOCKS, several * (len(recoveries) > 1)
        yield Figure("time_to_recover_seconds", "Time to recover", duration(recoveries[-1]), *about)
    if report.state == "running":
        saves = report.coverage["checkpoints"].source
        about = "steps since the last save", saves or steps, "" if saves else "no save was seen"
        yield Figure("unsaved_seconds", "Unsaved work", duration(report.unsaved_seconds), *about)
    if usual := report.step_seconds.usual:
        formula = "median, less phases"
        yield Figure("step_seconds.usual", "Usual step", duration(usual), formula, steps)


def _work(report: Report) -> Iterator[Figure]:
    formula, lost = "completed, less those lost", f"{number(report.steps.lost)} lost"
    steps = report.coverage["steps"].source or "the journal"
    yield Figure("steps.kept", "Steps kept", number(report.steps.kept), formula, steps, lost)
    for name, amounts, rate in (
        ("tokens", report.tokens, report.recent.tokens_per_second),
        ("samples", report.samples, report.recent.samples_per_second),
    ):
        if amounts.kept is not None:
            note = f"{scaled(amounts.lost or 0, '')} lost"
            note += f"; lately {scaled(rate, '')}/s" if rate else ""
            source = _source(report, name) if name in report.coverage else "count()"
            about = "of kept steps, over all ranks", source, note
            yield Figure(f"{name}.kept", f"{name.title()} kept", scaled(amounts.kept, ""), *about)


def _mfu_source(report: Report) -> str:
    """Or what it lacks."""
    flops, peak = _source(report, "flops"), _source(report, "peak")
    if not report.coverage["flops"].source:
        return f"FLOPs: {flops}"
    return f"{flops} FLOPs, {peak} peak" if report.coverage["peak"].source else peak


def _source(report: Report, part: str) -> str:
    coverage = report.coverage[part]
    return coverage.source or coverage.remedy or ""
