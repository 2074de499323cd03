"""How figures and users' text are written in the page and in its charts."""

import html
from collections.abc import Callable
from typing import Any

import msgspec
from markupsafe import Markup

from ettprobe import words
from ettprobe.journal.text import plain

LONGEST_TEXT, LONGEST_LABEL = 4000, 60


def shown(value: object) -> object:
    """Every value that a template prints. Escaping follows."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    lines = _cut(value, LONGEST_TEXT).expandtabs(4).split("\n")
    return "\n".join(map(plain, lines))


def label(text: str) -> str:
    """For a chart, as Plotly reads tags and entities in its labels."""
    return html.escape(plain(_cut(text, LONGEST_LABEL)), quote=False)


def script_json(data: object) -> Markup:
    """With no `<`, so that nothing in it can end its element."""
    return Markup(msgspec.json.encode(data).decode().replace("<", "\\u003c"))


def with_code(text: str) -> Markup:
    """Our own advice, which puts `code` in backticks and may quote a user's text."""
    parts = str(shown(text)).split("`")
    if len(parts) % 2 == 0:
        parts = ["`".join(parts)]
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if i % 2 else part for i, part in enumerate(parts))


def number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if value == round(value, 0) or abs(value) >= 1000 else f"{value:.3g}"


def share(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


FILTERS: dict[str, Callable[..., Any]] = {
    "money": words.money,
    "code": with_code,
    "counted": words.counted,
    "duration": words.duration,
    "gib": lambda size: "n/a" if size is None else f"{size / 2**30:.1f} GiB",
    "moment": words.moment,
    "number": number,
    "of": share,
    "percent": words.percent,
    "ranks": words.ranks,
    "scaled": words.scaled,
    "watt_hours": words.watt_hours,
    "width": lambda ratio: f"{min(max(ratio or 0, 0), 1):.3%}",
}
