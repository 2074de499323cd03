"""A Fleet as a table or CSV."""

import csv
import io
import textwrap
from collections.abc import Iterator
from datetime import datetime, timezone

from rich.cells import cell_len, chop_cells

from ettprobe.journal.text import plain
from ettprobe.ledger.categories import CATEGORIES
from ettprobe.ledger.fleet import Entry, Fleet, Group
from ettprobe.words import counted, percent

NAME_CELLS = 12  # the least that a name gets before it wraps
NAMED_WARNINGS = 3
_UNITS = {"gpu": "GPU", "rank": "rank"}
_TEXT_COLUMNS = ("STATE", "MOSTLY", "VERDICT")
_RUN_FIELDS = ("run", "dir", "state", "started_at", "wall_seconds", "world_size", "mfu")
_SUM_FIELDS = ("ett", "hours", "lost_hours", "largest_loss", "failures")


def as_csv(fleet: Fleet) -> str:
    """A row for each run, or for each group where there are groups."""
    items: list[Entry] | list[Group] = fleet.groups if fleet.by else fleet.runs
    fields = [*(("runs",) if fleet.by else _RUN_FIELDS), *_SUM_FIELDS]
    labels = fleet.by or sorted({name for item in items for name in item.labels})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    heads = [*fields, "weight", *(f"hours_in_{category}" for category in CATEGORIES)]
    writer.writerow(map(_inert, [*heads, *(f"label_{name}" for name in labels)]))
    for item in items:
        row = [_field(item, name) for name in fields] + [fleet.weight]
        row += map((item.hours_by_category or {}).get, CATEGORIES)
        writer.writerow(map(_inert, [*row, *map(item.labels.get, labels)]))
    return text.getvalue().removesuffix("\n")


def _field(item: Entry | Group, name: str) -> object:
    value = getattr(item, name)
    if name == "started_at":
        return datetime.fromtimestamp(value, timezone.utc).isoformat(timespec="seconds")
    return value


def _inert(cell: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    text = plain(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_table(fleet: Fleet, width: int) -> str:
    unit = _UNITS[fleet.weight]
    sums = [f"{unit.upper()}-H", "LOST", "ETT", "FAILS", "MOSTLY"]
    if fleet.by:
        rows = [[", ".join(fleet.by), "RUNS", *sums]]
        rows += [[_group_name(group), f"{group.runs:,}", *_sums(group)] for group in fleet.groups]
    else:
        rows = [["RUN", "STATE", *sums]]
        rows += [[entry.run, entry.state, *_sums(entry)] for entry in fleet.runs]
    notes = (line for note in _notes(fleet) for line in wrapped(note, width))
    return "\n".join([*aligned(rows, width), "", *notes] if fleet.runs else ["No run matches."])


def _group_name(group: Group) -> str:
    return ", ".join("(none)" if text is None else text for text in group.labels.values())


def _sums(item: Entry | Group) -> list[str]:
    hours = _hours(item.hours), _hours(item.lost_hours)
    return [*hours, percent(item.ett), f"{item.failures:,}", item.largest_loss or ""]


def _hours(hours: float | None) -> str:
    if hours is None:
        return "n/a"
    return f"{hours:,.{3 if hours < 1 else 1 if hours < 1000 else 0}f}"


def aligned(rows: list[list[str]], width: int) -> Iterator[str]:
    """Names wrap, as cutting could make two alike. A rich Table takes a second for 1,000 rows."""
    names = [plain(row[0]) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][1:]
    room = min(max(width - sum(widths) - 2 * len(widths), NAME_CELLS), max(map(cell_len, names)))
    pads = [str.ljust if head in _TEXT_COLUMNS else str.rjust for head in rows[0][1:]]
    for name, row in zip(names, rows, strict=True):
        first, *rest = chop_cells(name, max(room, 2)) or [""]
        cells = (pad(cell, size) for pad, cell, size in zip(pads, row[1:], widths, strict=True))
        yield "  ".join([first + " " * (room - cell_len(first)), *cells]).rstrip()
        yield from rest


def wrapped(note: str, width: int) -> Iterator[str]:
    for line in textwrap.wrap(plain(note), width, break_on_hyphens=False):
        yield from chop_cells(line, width)


def _notes(fleet: Fleet) -> Iterator[str]:
    total, unit = fleet.total, f"{_UNITS[fleet.weight]}-hours"
    lost = f", {_hours(total.lost_hours)} of {_hours(total.hours)} {unit} lost"
    yield f"{counted(total.runs, 'run')}: fleet ETT {percent(total.ett)}{lost * bool(total.hours)}."
    if fleet.weight == "rank":
        yield "No run used a GPU, so runs are weighted by their ranks."
    if total.runs_without_gpus:
        yield f"Left out of the sums: {counted(total.runs_without_gpus, 'run')} without GPUs."
    if total.runs_without_steps:
        runs = counted(total.runs_without_steps, "run")
        held = f" ({_hours(total.hours_without_steps)} {unit})" * bool(total.hours_without_steps)
        yield f"Left out of the sums: {runs} with no step seen{held}."
    if warned := [entry.run for entry in fleet.runs if entry.warnings]:
        more = f" and {len(warned) - NAMED_WARNINGS:,} more" * (len(warned) > NAMED_WARNINGS)
        yield f"With warnings, which --json lists: {', '.join(warned[:NAMED_WARNINGS])}{more}."
