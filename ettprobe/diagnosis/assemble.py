"""Puts the ledger's figures and the diagnosis together in one Report."""

from pathlib import Path
from typing import NamedTuple

from ettprobe.diagnosis.advice import advise
from ettprobe.diagnosis.failures import failures
from ettprobe.diagnosis.hangs import hangs
from ettprobe.diagnosis.stragglers import stragglers
from ettprobe.journal.reader import Journal
from ettprobe.ledger import gpus
from ettprobe.ledger.detail import detail
from ettprobe.ledger.ends import seconds_at_ends
from ettprobe.ledger.figures import figures, ratios
from ettprobe.ledger.lineage import Run
from ettprobe.ledger.report import Report, Rolling, Window
from ettprobe.ledger.screen import is_sound
from ettprobe.ledger.timeline import lay_out, lay_out_end
from ettprobe.ledger.tracks import tracks
from ettprobe.ledger.windows import Period

ROLLING = {"1h": 3600.0, "24h": 86400.0}


class Request(NamedTuple):
    """What a report is to hold."""

    period: Period | None = None
    brief: bool = False  # without the GPUs' history, which has to be read whole, and the advice
    detail: bool = False
    tracks: bool = False
    logs: tuple[Path, ...] = ()  # the job's own output, as evidence of why it failed


def assemble(
    run: Run,
    now: float,
    journals: list[Journal],
    name: str,
    peak_flops: float | None,
    request: Request,
) -> Report:
    timeline = whole = lay_out(run, now)
    start, end = whole.window
    monitors = gpus.monitors_of(whole, journals)
    found = failures(whole, monitors, request.logs)
    if request.period is not None:
        timeline = lay_out(run, now, bounds := request.period.bounds(end))
        found = [failure for failure in found if bounds.holds(failure.at)]
    report = figures(timeline, name, monitors, peak_flops)
    report.failures, report.stragglers = found, stragglers(whole, monitors)
    report.hangs = hangs(whole)
    report.warnings += run.memo.get("unsound", journals, lambda: _unsound(journals))
    if request.period is not None:
        report.window = Window(*timeline.window)
        if not report.wall_seconds:
            report.warnings.append("the window holds no part of this run")
    for span, seconds in ROLLING.items():
        if end - start <= seconds and timeline is whole:
            report.rolling[span] = Rolling(report.wall_seconds, report.ett, report.goodput)
        else:
            latest = lay_out_end(run, now, Period(last=seconds).bounds(end))
            report.rolling[span] = ratios(latest, peak_flops)
    if not request.brief:
        report.gpus, report.energy_joules = gpus.summarize(timeline, monitors)
        advise(report, timeline, monitors)
    report.seconds_at_ends = seconds_at_ends(timeline)
    if request.detail:
        report.detail = detail(timeline, monitors, peak_flops)
    if request.tracks:
        report.tracks = tracks(timeline)
    return report


def _unsound(journals: list[Journal]) -> list[str]:
    names = (journal.path.name for journal in journals if not is_sound(journal.process))
    return [f"{name} has a damaged first line, and is skipped" for name in names]
