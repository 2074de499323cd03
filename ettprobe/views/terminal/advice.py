"""The verdict and the findings, with which a report ends."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from ettprobe import words
from ettprobe.ledger.money import Costs
from ettprobe.ledger.report import Report
from ettprobe.ledger.report.advice import Finding
from ettprobe.views import phrases
from ettprobe.views.terminal import layout
from ettprobe.views.terminal.layout import Row, dim, heading, indented, styled, table
from ettprobe.words import duration

INDENT = 5  # past a finding's number


def verdict(report: Report) -> Iterator[RenderableType]:
    if (found := report.verdict) is None:
        return
    yield heading("Verdict")
    yield indented(styled(found.headline, "bold green" if found.healthy else "bold yellow"))
    below = {text for finding in report.findings for text in (finding.why, finding.next)}
    said = (("Why", found.why), ("Next", found.next))
    yield table((dim(name), _prose(text)) for name, text in said if text and text not in below)


def findings(report: Report, money: Costs | None) -> Iterator[RenderableType]:
    for index, finding in enumerate(report.findings):
        yield Text() if index else heading("What to change, largest saving first")
        yield table([(f"{index + 1}", styled(finding.title or finding.id, "bold"))])
        yield table(_finding(finding, money.findings[index] if money else None), indent=INDENT)


def _finding(finding: Finding, price: float | None) -> Iterator[Row]:
    saves = phrases.saving(finding)
    if finding.saves_range is not None:
        low, high = map(duration, finding.saves_range)
        saves += f"; between {low} and {high}" * (low != high)
    if (alone := finding.saves_alone_seconds or 0) > 1.05 * finding.saves_seconds:
        saves += f"; {duration(alone)} without the other changes"
    saves += "" if price is None else f"; worth {words.money(price)}"
    yield dim("Saves"), styled(saves, "green")
    yield dim("Why"), _prose(finding.why)
    if finding.evidence:
        yield dim("Evidence"), ", ".join(_fact(*item) for item in finding.evidence.items())
    yield dim("Change"), _prose(finding.next)


def _fact(name: str, value: float | str) -> str:
    """Names end in their units, as in the rest of the JSON."""
    if isinstance(value, str):
        shown = words.first_line(value, 100)
    elif name.endswith("_seconds"):
        name, shown = name.removesuffix("_seconds"), duration(value)
    elif name.endswith("bytes"):
        name, shown = name.removesuffix("_bytes"), words.scaled(value, "B")
    elif name.endswith("bytes_per_second"):
        name, shown = name.removesuffix("_bytes_per_second"), words.scaled(value, "B/s")
    else:
        shown = f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"
    return f"{name.replace('_', ' ')} {shown}"


def _prose(text: str) -> Text:
    return layout.lines(text.split("\n"))
