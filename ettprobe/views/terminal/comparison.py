"""A Comparison for a terminal."""

from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.text import Text

from ettprobe.diagnosis.compare import Change, Comparison, Side
from ettprobe.diagnosis.gates import START, Gate
from ettprobe.views.palette import CATEGORY_COLOURS
from ettprobe.views.terminal import layout
from ettprobe.views.terminal.layout import MAX_ROWS, Row, heading, indented, section, styled
from ettprobe.words import clipped, counted, duration, percent

BAR_CELLS, NAME_CELLS = 20, 48
_NAMES = {"ett": "ETT", "mfu": "MFU", START: "Time to start"}
_OUTCOME_STYLES = {"passed": "green", "failed": "bold red", "unknown": "bold yellow"}
_HEADS = [Text(name, "dim") for name in ("", "A", "B", "change")]


def render(found: Comparison, console: Console) -> str:
    return layout.text_of(_parts(found, console), console)


def _parts(found: Comparison, console: Console) -> Iterator[RenderableType]:
    yield layout.table([_side("A", found.a), _side("B", found.b)], indent=0)
    yield from section("", _figures(found), "lrrr")
    yield from section(_basis(found), _categories(found, console), "lrrr")
    yield from section("Init stages and named phases", _phases(found), "lrrr")
    yield from section("Warnings", (("-", styled(text, "yellow")) for text in found.warnings))
    yield heading("Verdict")
    yield indented(styled(verdict(found), "bold"))
    if found.a.failures != found.b.failures:
        yield indented(styled(f"{_failures('B', found.b)}; {_failures('A', found.a)}."))
    gates = ((styled(g.outcome, _OUTCOME_STYLES[g.outcome]), gate(g)) for g in found.gates)
    yield from section("Gates", gates)


def _side(letter: str, side: Side) -> Row:
    kept, ranks = f"{counted(side.steps, 'step')} kept", counted(side.world_size, "rank")
    facts = f"{duration(side.wall_seconds)}, {ranks}, {kept}"
    return Text(letter, "bold"), styled(side.run, "bold"), layout.state(side.state), facts


def _is_scaled(found: Comparison) -> bool:
    return found.work is not None and found.work.a_share != found.work.b_share


def _figures(found: Comparison) -> Iterator[Row]:
    a, b, start = found.a, found.b, found.time_to_start_seconds
    yield _HEADS
    if _is_scaled(found):
        yield "ETT as run", percent(a.ett), percent(b.ett)
    ett = "ETT for the same work" if _is_scaled(found) else "ETT"
    for name, ratio in ((ett, found.ett), ("MFU", found.mfu)):
        yield name, percent(ratio.a), percent(ratio.b), _points(ratio.change)
    yield "Time to start", *_times(start)
    yield "Usual step", duration(a.step_seconds), duration(b.step_seconds)
    yield "Failures", f"{a.failures:,}", f"{b.failures:,}"


def _basis(found: Comparison) -> str:
    if found.work is None or not _is_scaled(found):
        return "Where the time went"
    work = found.work
    letter, share = ("A", work.a_share) if work.a_share < 1 else ("B", work.b_share)
    amount = counted(work.amount, work.unit.removesuffix("s"))
    return f"Where the time went for {amount}, which is {100 * share:.3g}% of {letter}"


def _categories(found: Comparison, console: Console) -> Iterator[Row]:
    changes = {name: one for name, one in found.seconds.items() if one.a or one.b}
    largest = max((abs(one.change or 0) for one in changes.values()), default=0.0)
    # Against the wall time too, so that noise draws no long bar.
    scale = BAR_CELLS / max(largest, 0.1 * (found.wall_seconds.a or 0), 1e-9)
    yield _HEADS
    for name, one in changes.items():
        bar = layout.bar(abs(one.change or 0) * scale, CATEGORY_COLOURS[name], console)
        yield name, *_times(one), bar
    yield Text("all", "bold"), *_times(found.wall_seconds)


def _phases(found: Comparison) -> Iterator[Row]:
    ranked = sorted(found.phases.items(), key=lambda item: -abs(item[1].change or 0))
    if ranked:
        yield _HEADS
    for name, one in ranked[:MAX_ROWS]:
        yield clipped(name, NAME_CELLS), *_times(one)
    if hidden := ranked[MAX_ROWS:]:
        yield (layout.rest(len(hidden)),)


def _times(one: Change) -> tuple[str, str, Text]:
    change = one.change or 0.0
    if duration(abs(change)) == "0 s":
        return duration(one.a), duration(one.b), Text()
    text = f"{'+' if change > 0 else '-'}{duration(abs(change))}"
    return duration(one.a), duration(one.b), Text(text, "red" if change > 0 else "green")


def _points(change: float | None) -> Text:
    if change is None or abs(change) < 0.0005:
        return Text()
    return Text(f"{100 * change:+.1f} points", "green" if change > 0 else "red")


def verdict(found: Comparison) -> str:
    cause, wall = found.main_cause, found.wall_seconds
    if cause is None:
        return "The runs spend their time alike."
    change, basis = wall.change or 0.0, " for the same work" * (found.work is not None)
    share = f" ({abs(change) / wall.a:.1%})" if wall.a else ""
    whole = f"{duration(abs(change))}{share} {'more' if change >= 0 else 'less'}"
    what = cause.category + (f", mostly {cause.phase}" if cause.phase else "")
    if cause.category == "productive" and found.work is not None:
        what = "slower steps" if cause.seconds > 0 else "faster steps"
    amount = f"{'+' if cause.seconds > 0 else '-'}{duration(abs(cause.seconds))}"
    return f"B takes {whole} than A{basis}. Main cause: {what} ({amount})."


def _failures(letter: str, side: Side) -> str:
    cost = f", costing {duration(side.failure_seconds)}" if side.failures else ""
    return f"{letter} had {counted(side.failures, 'failure')}{cost}"


def gate(one: Gate) -> str:
    name = _NAMES[one.figure]
    if one.worse_by is None or one.limit is None:
        return f"{one.flag} needs {name}, and {one.why}"
    amount, limit = (
        duration(value) if one.figure == START else f"{100 * value:.2f} points"
        for value in (abs(one.worse_by), one.limit)
    )
    verb = "rose" if (one.worse_by > 0) == (one.figure == START) else "fell"
    moved = f"{verb} by {amount}" if one.worse_by else "did not change"
    allows = f"{one.flag} {one.given} allows {limit}"
    if one.given.endswith("%"):
        allows += ", as a share of A's"
    elif one.figure == START and one.given[-1].isdigit() and 0 < one.limit < 1:
        allows += f" (for a share of A's, write {100 * one.limit:g}%)"
    return f"{name} {moved}; {allows}"
