"""Parts of a Report in words, and the summary that `ettprobe run` ends with."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from ettprobe.journal.text import plain
from ettprobe.ledger.coverage import CATEGORIES_OF
from ettprobe.ledger.report import GpuReport, KeptAndLost, Report
from ettprobe.ledger.report.advice import Finding
from ettprobe.ledger.report.failures import Failure
from ettprobe.ledger.report.ranks import Hang, Straggler
from ettprobe.words import counted, duration, first_line, percent


def kept_and_lost(amounts: KeptAndLost) -> str:
    return f"{amounts.kept:,} kept, {amounts.lost:,} lost"


def mfu(report: Report) -> str:
    """With what qualifies it."""
    if report.goodput.model is None:
        return "n/a"
    measured = any(peak.source == "measured" for peak in report.flops.peaks)
    text = ("at least " if report.flops.lower_bound else "") + percent(report.goodput.model)
    return text + (" of a measured peak" if measured else "")


def unseen(report: Report) -> list[str]:
    """The categories that are 0 only because no hook sees them."""
    parts = (part for part in CATEGORIES_OF if report.coverage[part].source is None)
    return [name for part in parts for name in CATEGORIES_OF[part] if not report.seconds[name]]


def _gpu_troubles(gpu: GpuReport) -> list[str]:
    found = [f"XID {xid}" for xid in gpu.xids] + ["lost"] * gpu.lost
    found += [f"{count} new {name}" for name, count in gpu.new_errors.items() if count]
    return found + [f"throttled by {reason}" for reason in gpu.throttle_reasons or ()]


def gpus_with_troubles(report: Report) -> list[tuple[GpuReport, list[str]]]:
    """Those that have any come first."""
    found = ((gpu, _gpu_troubles(gpu)) for gpu in report.gpus)
    return sorted(found, key=lambda pair: (not pair[1], pair[0].ranks))


def culprit(event: Failure | Straggler) -> str:
    who = "the job" if event.rank is None else f"rank {event.rank}"
    return f"{who} on {event.host}" if event.host else who


def failure(event: Failure) -> str:
    return plain(f"{culprit(event)}: {event.cause} ({first_line(event.message)})")


def hang(event: Hang) -> str:
    verb = "HANGING" if event.ongoing else "hung"
    end = ", until --hang-timeout" if event.timed_out else ""
    return plain(f"{verb} for {duration(event.seconds)}{end}: {event.summary}")


def slowness(slow: Straggler) -> str:
    amount = f", {slow.slower_by:.0%} slower than the others" if slow.slower_by else ""
    reason = f" ({slow.reason})" if slow.reason else ""
    return plain(f"{slow.kind}{amount}{reason}; held the job up for {duration(slow.seconds)}")


def saving(finding: Finding) -> str:
    hours = finding.saves_gpu_hours
    if not hours:
        return duration(finding.saves_seconds)
    amount = f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"
    return f"{duration(finding.saves_seconds)} ({amount} GPU-hours)"


def summary(report: Report, folder: Path | str) -> list[str]:
    number = f" --run {report.run_number}" if report.runs_in_folder > 1 else ""
    nearby = isinstance(folder, Path) and folder.is_relative_to(Path.cwd())
    shown = shlex.quote(str(os.path.relpath(folder) if nearby else folder))
    lines = [*_outcome(report), *_diagnosis(report), f"more: ettprobe report {shown}{number}"]
    return list(map(plain, lines))


def _outcome(report: Report) -> Iterator[str]:
    head = f"{report.run} {report.state} after {duration(report.wall_seconds)}"
    if report.ett is None:
        yield f"{head}; {report.coverage['steps'].remedy}"
        return
    steps = f"{counted(report.steps.kept or 0, 'step')} kept, {report.steps.lost:,} lost"
    yield f"{head}: ETT {percent(report.ett)}, MFU {mfu(report)}, {steps}"
    losses = sorted(report.seconds.items(), key=lambda item: -item[1])
    worst = [f"{name} {duration(s)}" for name, s in losses if name != "productive" and s][:4]
    hidden = f"; unseen: {', '.join(unseen(report))}" if unseen(report) else ""
    yield f"not productive: {', '.join(worst) or 'nothing'}{hidden}"


def _diagnosis(report: Report) -> Iterator[str]:
    """The worst of each kind of trouble."""
    if report.failures:
        latest = report.failures[-1]
        yield f"{counted(len(report.failures), 'failure')}, the latest in {failure(latest)}"
        if report.state == "failed" and latest.next:
            yield f"next: {first_line(latest.next, 300)}"
    told = report.failures[-1].message if report.failures else ""
    if hangs := [one for one in report.hangs if one.summary not in told]:
        yield hang(max(hangs, key=lambda one: (one.ongoing, one.seconds)))
    if report.stragglers:
        slow = max(report.stragglers, key=lambda one: one.seconds)
        yield f"rank {slow.rank} is slow: {slowness(slow)}"
    for finding in report.findings[:1]:
        change = " ".join(finding.next.split())
        yield f"to save {saving(finding)}: {first_line(change, 300)}"
