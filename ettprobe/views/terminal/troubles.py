"""Failures, hangs and slow ranks."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from ettprobe import words
from ettprobe.ledger.money import Costs
from ettprobe.ledger.report import Report
from ettprobe.ledger.report.failures import Failure
from ettprobe.ledger.report.ranks import Hang
from ettprobe.views import phrases
from ettprobe.views.terminal import layout
from ettprobe.views.terminal.layout import MAX_ROWS, Row, dim, heading, indented, styled, table
from ettprobe.words import counted, duration, first_line

IN_FULL = 3  # failures, hangs
LISTED = 4  # pieces of evidence, symptoms, groups of ranks
FRAMES = 4


def alarm(report: Report) -> Iterator[RenderableType]:
    for hang in report.hangs:
        if hang.ongoing:
            yield Text.assemble("\n", styled(phrases.hang(hang), layout.ALARM))


def failures(report: Report, money: Costs | None) -> Iterator[RenderableType]:
    """The latest of each cause in full, and others on a line each."""
    if not (every := report.failures):
        return
    causes = Counter(failure.cause for failure in every).most_common()
    tally = ", ".join(f"{count:,} x {cause}" for cause, count in causes)
    yield heading("Failures", tally if len(every) > 1 else "")
    latest = {failure.cause: index for index, failure in enumerate(every)}
    in_full = sorted(latest.values())[-IN_FULL:]
    shown = sorted({*range(len(every))[-MAX_ROWS:], *in_full})
    digits = len(str(every[-1].attempt))
    for index in shown:
        failure = every[index]
        price = f" ({words.money(money.failures[index])})" if money else ""
        about = f" in {phrases.culprit(failure)}, cost {duration(failure.cost_seconds)}{price}"
        line = Text.assemble(styled(failure.cause, "bold red"), styled(about))
        yield table([(f"attempt {failure.attempt:<{digits}}", line)])
        if index in in_full:
            yield table(_failure(failure), indent=4)
    yield from layout.more(len(every) - len(shown))


def _failure(failure: Failure) -> Iterator[Row]:
    yield dim("Message"), first_line(failure.message, 300)
    if more := failure.message.strip().split("\n")[1:]:  # a worker's error ends with the real one
        yield "", "… " * (len(more) > 1) + first_line(more[-1], 300)
    if failure.domains:
        yield dim("Domains"), ", ".join(failure.domains)
    bill = failure.bill
    parts = {"detection": bill.detection, "downtime": bill.downtime, "restart": bill.restart}
    parts["lost work"] = bill.lost_work
    if any(parts.values()):
        yield dim("Bill"), ", ".join(f"{name} {duration(s)}" for name, s in parts.items() if s)
    said = first_line(failure.message)
    evidence = [(one.source, first_line(one.text)) for one in failure.evidence]
    yield from _listed("Evidence", [f"{kind}: {text}" for kind, text in evidence if text != said])
    symptoms = [
        f"{words.ranks(one.ranks)}: {one.cause} ({first_line(one.message, 100)})"
        for one in failure.symptoms
    ]
    yield from _listed("Symptoms", symptoms)
    if failure.frames:
        yield dim("Stack"), layout.lines(failure.frames[-FRAMES:])
    if failure.next:
        yield dim("Next"), layout.lines(failure.next.splitlines())


def _listed(name: str, items: list[str]) -> Iterator[Row]:
    if items:
        rest = [f"and {len(items) - LISTED} more in --json"] if items[LISTED:] else []
        yield dim(name), layout.lines(items[:LISTED] + rest)


def hangs(report: Report) -> Iterator[RenderableType]:
    if not report.hangs:
        return
    worst = sorted(report.hangs, key=lambda hang: (hang.ongoing, hang.seconds))[-IN_FULL:]
    yield heading("Hangs")
    for hang in sorted(worst, key=lambda hang: hang.since):
        length = f"{duration(hang.seconds)}{' so far' * hang.ongoing}"
        about = styled(
            f" from {words.moment(hang.since)}{', ended by --hang-timeout' * hang.timed_out}"
        )
        yield table([(f"attempt {hang.attempt}", Text.assemble((length, "bold red"), about))])
        yield indented(styled(hang.summary), 4)
        yield table(_stacks(hang), indent=4)
    yield from layout.more(len(report.hangs) - len(worst))


def _stacks(hang: Hang) -> Iterator[Row]:
    """The odd ones out first, and with more of their stacks."""
    odd = set(hang.odd_ranks)
    for group in sorted(hang.groups, key=lambda group: odd.isdisjoint(group.ranks))[:LISTED]:
        is_odd = not odd.isdisjoint(group.ranks)
        frames = group.frames[-FRAMES:] if is_odd or not odd else group.frames[-1:]
        name = styled(words.ranks(group.ranks, 3), "bold" if is_odd else "dim")
        yield name, layout.lines(frames or [group.where])


def stragglers(report: Report) -> Iterator[Row]:
    ranked = sorted(report.stragglers, key=lambda slow: -slow.seconds)
    for slow in ranked[:MAX_ROWS]:
        yield phrases.culprit(slow), phrases.slowness(slow)
    if hidden := ranked[MAX_ROWS:]:
        yield "", dim(f"and {counted(len(hidden), 'more rank')} in --json")
