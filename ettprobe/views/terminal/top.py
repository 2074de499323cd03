"""One frame of `ettprobe top`. No line wraps, and what does not fit gives way to what is worse."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from ettprobe import words
from ettprobe.journal.stall_events import overdue_after
from ettprobe.ledger.now import GpuNow, Now, RankNow
from ettprobe.ledger.report import Report
from ettprobe.views import phrases
from ettprobe.views.palette import CATEGORY_COLOURS
from ettprobe.views.terminal import layout, spent
from ettprobe.views.terminal.layout import GAP, dim, styled
from ettprobe.words import counted, duration, percent

QUIET_SECONDS = 30.0  # longer than an upload takes
NAME_CELLS = 21

Cells = list[str | Text]


def frame(report: Report, now: Now, console: Console, height: int) -> list[Text]:
    lines = list(_head(report, now, console))
    room = max(height - len(lines), 0)
    # Each table needs a blank line, a heading and a row.
    for_gpus = min(len(now.gpus) + 2, max(room // 2, room - len(now.ranks) - 2))
    for_gpus *= bool(now.gpus) and for_gpus >= 3
    lines += _ranks(report, now.ranks, room - for_gpus) + _gpus(now.gpus, for_gpus)
    return lines[:height]


def fitted(lines: list[Text], console: Console) -> list[str]:
    shown = [line.copy() for line in lines]
    for line in shown:
        line.truncate(console.width, overflow="crop" if console.options.ascii_only else "ellipsis")
        line.no_wrap = True
    return layout.text_of(shown, console).split("\n")


def _head(report: Report, now: Now, console: Console) -> Iterator[Text]:
    yield spent.title(report)
    yield from (styled(phrases.hang(hang), layout.ALARM) for hang in report.hangs if hang.ongoing)
    yield _pairs({"Now": _doing(report, now), "Steps": phrases.kept_and_lost(report.steps)})
    recent, usual = report.recent, report.step_seconds.usual
    figures = {"ETT": percent(report.ett)}
    figures["MFU"] = ">" * bool(report.flops.lower_bound and recent.mfu) + percent(recent.mfu)
    if recent.samples_per_second and not recent.tokens_per_second:
        figures["Samples/s"] = words.scaled(recent.samples_per_second, "")
    else:
        rate = recent.tokens_per_second
        figures["Tokens/s"] = "n/a" if rate is None else words.scaled(rate, "")
    yield _pairs(figures | {"Step": duration(usual), "Unsaved": duration(report.unsaved_seconds)})
    yield from _shares(report, console)
    if report.failures:
        count = counted(len(report.failures), "failure")
        yield styled(f"{count}, the latest in {phrases.failure(report.failures[-1])}", "red")
    if report.warnings:
        yield styled(f"{counted(len(report.warnings), 'warning')}: {report.warnings[0]}", "yellow")


def _pairs(figures: dict[str, str]) -> Text:
    pairs = (Text.assemble(dim(f"{name} "), styled(text, "bold")) for name, text in figures.items())
    return Text("   ").join(pairs)


def _doing(report: Report, now: Now) -> str:
    attempt = report.attempts[-1]
    if report.state != "running":
        return report.state
    if attempt.outcome != "running":
        return "downtime, until the job restarts"
    if not now.ranks:
        return "launch"
    lead = now.ranks[0]
    if lead.doing == "training" and any(hang.ongoing for hang in report.hangs):
        return "stall"
    silence = report.started_at + report.wall_seconds - (report.last_step_at or 0.0)
    if lead.doing == "training" and silence >= overdue_after(report.step_seconds.usual or silence):
        return f"no step for {duration(silence)}"
    return "shutdown" if lead.doing == "ended" else _phase(lead)


def _phase(rank: RankNow) -> str:
    name = words.clipped(rank.doing, 28)
    return name if rank.for_seconds is None else f"{name} for {duration(rank.for_seconds)}"


def _shares(report: Report, console: Console) -> Iterator[Text]:
    """One bar of the wall time, and a legend of as many categories as fit."""
    if not report.wall_seconds:
        return
    block, width = "#" if console.options.ascii_only else "█", min(console.width, 100)
    bar, legend, reached, fits = Text(), Text(), 0.0, True
    for name, seconds in sorted(report.seconds.items(), key=lambda item: -item[1]):
        share, colour = seconds / report.wall_seconds, CATEGORY_COLOURS[name]
        reached += share
        bar.append(block * (round(reached * width) - bar.cell_len), colour)
        swatch = (f"{block} ", colour) if _has_colour(console) else ""
        entry = Text.assemble("  " if legend else "", swatch, f"{name} {percent(share)}")
        fits = fits and share >= 0.0005 and legend.cell_len + entry.cell_len <= width
        if fits:
            legend += entry
    if _has_colour(console):
        yield bar
    yield legend


def _has_colour(console: Console) -> bool:
    return console.color_system is not None


def _ranks(report: Report, ranks: list[RankNow], height: int) -> list[Text]:
    groups = (group for hang in report.hangs if hang.ongoing for group in hang.groups)
    places = {rank: group.where for group in groups for rank in group.ranks}
    remarks = _remarks(report, ranks, places)
    order = {rank: index for index, rank in enumerate(remarks)}
    seconds = max(report.attempts[-1].seconds, 1.0)
    is_unseen = "data_wait" in phrases.unseen(report)

    def badness(one: RankNow) -> tuple[int, int, int]:
        # In whole percent, or the rows would change places at every refresh.
        waited = int(100 * one.data_wait_seconds / seconds)
        return order.get(one.rank, len(order)), -waited, one.rank

    def row(one: RankNow) -> Cells:
        said = [styled(_phase(one)), remarks.get(one.rank)]
        if one.rank in places and one.doing == "training":
            said = [remarks.get(one.rank) or styled(f"waiting in {places[one.rank]}")]
        doing = Text("; ").join(filter(None, said))
        waited = "unseen" if is_unseen else duration(one.data_wait_seconds)
        return [str(one.rank), _short(one.host, 16), f"{one.steps:,}", waited, doing]

    shown = sorted(ranks, key=badness)[: max(height - 2, 0)]
    heads: Cells = ["RANK", "HOST", "STEPS", "DATA WAIT", "NOW"]
    return _table(heads, "rlrrl", list(map(row, shown)), len(ranks), "rank")


def _remarks(report: Report, ranks: list[RankNow], places: dict[int, str]) -> dict[int, Text]:
    """By rank, the worst first."""
    found: list[tuple[int | None, str, str]] = []
    for hang in (hang for hang in report.hangs if hang.ongoing):
        found += [
            (rank, f"stuck in {places.get(rank, '?')}", "bold red") for rank in hang.odd_ranks
        ]
    for failure in report.failures:
        if failure.attempt == len(report.attempts) - 1:
            found.append((failure.rank, failure.cause, "bold red"))
    for one in ranks:
        if one.doing not in ("ended", "failed", "launch") and one.since_record > QUIET_SECONDS:
            found.append((one.rank, f"silent for {duration(one.since_record)}", "red"))
    for slow in sorted(report.stragglers, key=lambda slow: -slow.seconds):
        amount = f" by {slow.slower_by:.0%}" if slow.slower_by else ""
        found.append((slow.rank, f"slow {slow.kind}{amount}", "yellow"))
    remarks: dict[int, Text] = {}
    for rank, text, style in found:
        if rank is not None and rank not in remarks:
            remarks[rank] = styled(text, style)
    return remarks


def _gpus(gpus: list[GpuNow], height: int) -> list[Text]:
    def badness(gpu: GpuNow) -> tuple[bool, bool, int, list[int]]:
        faults = [one for one in gpu.troubles if one == "lost" or one.startswith("XID")]
        busy = round(gpu.readings.get("utilization_ratio", 1.0) * 5)
        return not faults, not gpu.troubles, busy, gpu.ranks

    rows = list(map(_gpu, sorted(gpus, key=badness)[: max(height - 2, 0)]))
    heads: Cells = ["RANK", "GPU", "BUSY", "MEMORY", "POWER", "TEMP", ""]
    return _table(heads, "rlrrrrl", rows, len(gpus), "GPU")


def _gpu(gpu: GpuNow) -> Cells:
    def reading(name: str, form: str, unit: float = 1.0) -> str:
        return form.format(gpu.readings[name] / unit) if name in gpu.readings else ""

    total = reading("memory_total_bytes", "/{:.0f}", 2**30)
    figures = (
        reading("utilization_ratio", "{:.0%}"),
        reading("memory_used_bytes", f"{{:.0f}}{total} GiB", 2**30),
        reading("power_watts", "{:.0f} W"),
        reading("temperature_celsius", "{:.0f} C"),
    )
    ranks = f"{gpu.ranks[0]}{'+' * (len(gpu.ranks) > 1)}"
    name = _short(gpu.name.removeprefix("NVIDIA "), NAME_CELLS)
    return [ranks, name, *(one or "n/a" for one in figures), styled(", ".join(gpu.troubles), "red")]


def _short(name: str, cells: int) -> str:
    """Names may differ at either end."""
    half = cells // 2 - 1
    return name if len(name) <= cells else f"{name[:half]}..{name[-half:]}"


def _table(heads: Cells, sides: str, rows: list[Cells], total: int, noun: str) -> list[Text]:
    if not rows:
        return []
    cells = [list(map(layout.cell, row)) for row in (heads, *rows)]
    for column, side in zip(zip(*cells, strict=True), sides[:-1], strict=False):
        width = max(one.cell_len for one in column)
        for one in column:
            (one.pad_left if side == "r" else one.pad_right)(width - one.cell_len)
    head, *lines = (Text(" " * GAP).join(row) for row in cells)
    head.rstrip()
    head.stylize("bold")
    if len(rows) < total:
        head += dim(f"  (worst {len(rows)} of {counted(total, noun)})")
    return [Text(), head, *lines]
