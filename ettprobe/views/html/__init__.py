"""The Report as one HTML page that needs no network. docs/page.md describes it."""

import base64
import functools
import hashlib
from collections.abc import Mapping
from importlib import resources
from typing import Any

import jinja2
import msgspec

from ettprobe.ledger import money
from ettprobe.ledger.report import Report
from ettprobe.version import __version__
from ettprobe.views import phrases
from ettprobe.views.html import charts, figures, text
from ettprobe.views.palette import CATEGORY_COLOURS


def render(report: Report, *, gpu_hour_price: float | None = None) -> str:
    """Of a report made with `detail=True`."""
    return markup(report, gpu_hour_price=gpu_hour_price) + scripts()


def markup(
    report: Report,
    *,
    gpu_hour_price: float | None = None,
    live: bool = False,
    has_index: bool = False,
) -> str:
    """The page up to its scripts, which is all that a live page asks for again."""
    if report.detail is msgspec.UNSET:
        raise ValueError("the page needs a report that was made with detail=True")
    costs = None if gpu_hour_price is None else money.costs(report, gpu_hour_price)
    drawn = charts.charts(report, report.detail)
    return _fill(
        "report.html",
        live,
        report=report,
        detail=report.detail,
        costs=costs,
        has_index=has_index,
        layers=figures.layers(report),
        tiles=list(figures.tiles(report, costs)),
        gpus=phrases.gpus_with_troubles(report),
        spent=figures.largest_first(report.seconds),
        unseen=phrases.unseen(report),
        charts=drawn,
        data=text.script_json({"charts": drawn, "edges": charts.extent(report.detail)}),
    )


def index(runs: Mapping[str, Report | str]) -> str:
    """A live list of runs by name, each with its report or with why it has none."""
    return _fill("index.html", True, runs=runs)


def notice(title: str, message: str, *, has_index: bool = False) -> str:
    """A live page with nothing to show yet. It turns into the report when there is one."""
    return _fill("notice.html", True, title=title, message=message, has_index=has_index)


def scripts(has_charts: bool = True) -> str:
    """The end of the page."""
    sources = _sources()[not has_charts :]
    return "".join(f"<script>{source}</script>\n" for source in sources) + "</body>\n</html>\n"


@functools.cache
def policy(*, live: bool) -> str:
    """Only our own scripts run, and nothing is loaded. Plotly sets its styles inline."""
    digests = (hashlib.sha256(source.encode()).digest() for source in _sources())
    hashes = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
    return (
        f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data:;"
        " base-uri 'none'; form-action 'none'" + ("; connect-src 'self'" if live else "")
    )


def _sources() -> list[str]:
    names = "vendor/plotly-cartesian.min.js", "templates/page.js"
    return [resources.files(__name__).joinpath(name).read_text("utf-8") for name in names]


def _fill(template: str, live: bool, **values: Any) -> str:
    return _templates().get_template(template).render(live=live, policy=policy(live=live), **values)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        finalize=text.shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters.update(text.FILTERS)
    templates.globals.update(colours=CATEGORY_COLOURS, meanings=figures.MEANINGS)
    templates.globals.update(version=__version__)
    return templates
