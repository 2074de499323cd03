"""The headline figures, and where the time went."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from ettprobe import words
from ettprobe.ledger.categories import INIT_STAGES
from ettprobe.ledger.money import Costs
from ettprobe.ledger.report import Report
from ettprobe.views import phrases
from ettprobe.views.palette import CATEGORY_COLOURS
from ettprobe.views.terminal import layout
from ettprobe.views.terminal.layout import MAX_ROWS, Row, dim, styled
from ettprobe.words import counted, duration, percent

BAR_CELLS, NAME_CELLS = 40, 64
_SOURCES = {
    "declared": "resumed_from()",
    "identity": "checkpoint",
    "optimizer": "optimizer",
}


def title(report: Report) -> Text:
    ranks = counted(report.world_size, "rank")
    if report.ranks_seen < report.world_size:
        ranks = f"{report.ranks_seen:,} of {ranks}"
    facts = [duration(report.wall_seconds), ranks, counted(len(report.attempts), "attempt")]
    facts += [f"{name}={text}" for name, text in report.labels.items()]
    about = ", ".join(facts)
    if report.runs_in_folder > 1:
        about += f" (run {report.run_number} of {report.runs_in_folder} here; see --run)"
    return Text("  ").join((styled(report.run, "bold"), layout.state(report.state), styled(about)))


def headlines(report: Report, money: Costs | None) -> Iterator[Row]:
    if (window := report.window) is not None:
        yield "Window", f"{words.moment(window.since)} to {words.moment(window.until)}"
    yield from _ratios(report)
    if money is not None:
        total = f"{words.money(money.total)} at {words.money(money.price)} a {money.unit}"
        yield "Cost", f"{total}, of which {words.money(money.unproductive)} not productive"
    yield "Time to start", duration(report.time_to_start_seconds)
    if len(recoveries := report.time_to_recover_seconds) > 4:
        latest, longest = duration(recoveries[-1]), duration(max(recoveries))
        yield "Time to recover", f"latest {latest}, longest {longest}, of {len(recoveries)}"
    elif recoveries:
        yield "Time to recover", ", ".join(map(duration, recoveries))
    usual = report.step_seconds.usual
    pace = f", usually {duration(usual)} each" if usual else ""
    yield "Steps", phrases.kept_and_lost(report.steps) + pace
    for name, amounts in (("Tokens", report.tokens), ("Samples", report.samples)):
        if amounts.kept is not None:
            yield name, phrases.kept_and_lost(amounts)
    if report.checkpoints:
        yield "Checkpoints", f"{report.checkpoints:,}"
    if report.state == "running":
        yield "Unsaved", duration(report.unsaved_seconds)


def _ratios(report: Report) -> Iterator[Row]:
    goodput, ett = report.goodput, Text(percent(report.ett), "bold")
    if "queue" in report.phases:
        ett = Text.assemble(ett, f" ({percent(report.ett_without_queue)} without queue time)")
    yield "ETT", ett
    yield "MFU", Text(phrases.mfu(report), "bold")
    layers = f"infra {percent(goodput.infra)} x framework {percent(goodput.framework)}"
    if goodput.model is not None:
        layers += f" x model {percent(goodput.model)} = {percent(goodput.training)}"
    if goodput.infra is not None:
        yield "Goodput", layers
    for name, part in report.rolling.items():
        if report.window is None and part.wall_seconds < report.wall_seconds - 1:
            yield f"Last {name}", f"ETT {percent(part.ett)}, MFU {percent(part.goodput.model)}"


def categories(report: Report, money: Costs | None, console: Console) -> Iterator[Row]:
    unseen, hours, energy = phrases.unseen(report), report.gpu_hours, report.energy_joules
    shares = {name: s / (report.wall_seconds or 1) for name, s in report.seconds.items()}
    rows: dict[str, list[str | Text]] = {}
    for name, seconds in report.seconds.items():
        row = [name, duration(seconds), percent(shares[name])]
        row += [f"{hours[name]:,.{0 if max(hours.values()) > 999 else 3}f} GPU-h"] if hours else []
        row += [words.watt_hours(energy[name])] if energy else []
        row += [words.money(money.by_category[name], money.total)] if money else []
        row = [name, "unseen"] if name in unseen else row
        rows[name] = list(row if seconds else map(dim, row))
    cells = min(layout.room_beside(list(rows.values()), console), BAR_CELLS)
    for name, figures in rows.items():
        bar = layout.bar(shares[name] * max(cells, 0), CATEGORY_COLOURS[name], console)
        yield [*figures, bar] if bar else figures


def phases(report: Report) -> Iterator[Row]:
    stages = [name for name in INIT_STAGES if name in report.phases]
    named = sorted(report.phases.keys() - stages, key=lambda name: (-report.phases[name], name))
    for name in stages + named[:MAX_ROWS]:
        yield words.clipped(name, NAME_CELLS), duration(report.phases[name])
    if named[MAX_ROWS:]:
        yield (layout.rest(len(named) - MAX_ROWS),)


def setup_calls(report: Report) -> Iterator[Row]:
    for calls in report.setup_calls[:5]:
        yield f"{calls.count:,} x", duration(calls.seconds), calls.op, calls.caller


def attempts(report: Report) -> Iterator[Row]:
    if len(report.attempts) > MAX_ROWS:
        yield "", dim("...")
    for index, attempt in list(enumerate(report.attempts))[-MAX_ROWS:]:
        notes = []
        if attempt.resume_source == "scratch":
            notes.append("from scratch")
        elif attempt.resume_source is not None:
            source = _SOURCES.get(attempt.resume_source, attempt.resume_source)
            notes.append(f"from step {attempt.resumed_from:,} ({source})")
        if attempt.open_phase is not None:
            verb = "now in" if attempt.outcome == "running" else "interrupted in"
            notes.append(f"{verb} {attempt.open_phase}")
        outcome, steps = layout.state(attempt.outcome), phrases.kept_and_lost(attempt.steps)
        yield str(index), outcome, duration(attempt.seconds), steps, "; ".join(notes)


def coverage(report: Report) -> Iterator[Row]:
    for part, seen in report.coverage.items():
        said = styled(seen.source or ""), styled(seen.remedy or "", "yellow")
        yield part, Text("; ").join(filter(None, said))


def warnings(report: Report) -> Iterator[Row]:
    for warning in report.warnings[: 2 * MAX_ROWS]:
        yield "-", styled(warning, "yellow")
    if hidden := report.warnings[2 * MAX_ROWS :]:
        yield "", layout.rest(len(hidden))
