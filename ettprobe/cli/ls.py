"""`ettprobe ls`."""

import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ettprobe import settings
from ettprobe.cli import files, options, progress
from ettprobe.journal import location
from ettprobe.journal.text import clean

if TYPE_CHECKING:
    from ettprobe.ledger.fleet import Unreadable
    from ettprobe.ledger.report import Report
    from ettprobe.ledger.windows import Period


@click.command("ls")
@click.argument("roots", metavar="[ROOT]...", nargs=-1, type=options.PLACE)
@click.option("--label", metavar="NAME=VALUE", multiple=True, help="Only runs with this label.")
@click.option("--by", metavar="NAME", multiple=True, help="A row for each value of this label.")
@options.period_options
@options.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(
    roots: tuple[str, ...],
    label: tuple[str, ...],
    by: tuple[str, ...],
    period: "Period | None",
    as_json: bool,
    as_csv: bool,
) -> None:
    """Rank runs by the GPU-hours that they lost.

    Each ROOT is a folder or URL with runs below it; the default is ettprobe-runs.
    --last counts back from now, so that all runs share one window.

    \b
      ettprobe ls runs/
      ettprobe ls runs/ --by team --last 7d
    """
    from ettprobe.ledger.fleet import add_up
    from ettprobe.views import fleet as view

    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    wanted = _wanted(label)
    reports, unreadable = read_runs(roots, period)
    names = [name.strip() for name in ",".join(by).split(",") if name.strip()]
    _check_known([*wanted, *names], [report for runs in reports.values() for report in runs])
    chosen = {
        folder: [one for one in runs if _matches(one, wanted) and (not period or one.wall_seconds)]
        for folder, runs in reports.items()
    }
    fleet = add_up(chosen, unreadable, list(dict.fromkeys(names)))
    if as_json:
        files.show_json(fleet)
    elif as_csv:
        click.echo(view.as_csv(fleet).encode())
    else:
        files.show(view.as_table(fleet, shutil.get_terminal_size().columns))


def read_runs(
    roots: Sequence[str], period: "Period | None"
) -> "tuple[dict[str, list[Report]], list[Unreadable]]":
    """Brief reports of each folder's runs. It names the unreadable, and exits if all are."""
    places = [place for root in roots or ["ettprobe-runs"] for place in _runs_below(root)]
    reports, unreadable = _read(places, period)
    for one in unreadable:
        files.say(f"left out {one.dir}: {one.error}")
    if not reports:
        sys.exit(1)
    return reports, unreadable


def _wanted(pairs: Sequence[str]) -> dict[str, set[str]]:
    wanted: dict[str, set[str]] = {}
    for pair in (pair for text in pairs for pair in text.split(",")):
        name, _, value = map(str.strip, pair.partition("="))
        if not name or not value:
            raise click.UsageError(
                f"--label must be NAME=VALUE, such as team=vision (got {pair!r})"
            )
        wanted.setdefault(name, set()).add(value)
    return wanted


def _matches(report: "Report", wanted: dict[str, set[str]]) -> bool:
    return all(report.labels.get(name) in values for name, values in wanted.items())


def _check_known(names: list[str], reports: "list[Report]") -> None:
    known = sorted({name for report in reports for name in report.labels})
    for name in names:
        if name not in known:
            hint = f"they have {', '.join(known)}" if known else "see `ettprobe run --label`"
            raise click.ClickException(f"no run has the label {name}; {hint}")


def _runs_below(root: str) -> list[Path | str]:
    where = settings.DIR.read(root, "ROOT")
    if isinstance(where, Path) and not where.is_dir():
        raise click.ClickException(f"{where} is not a folder")
    found = location.find_runs(where)
    if not found:
        files.say(f"no run at or below {where}")
    return found


def _read(
    places: list[Path | str], period: "Period | None"
) -> "tuple[dict[str, list[Report]], list[Unreadable]]":
    from concurrent.futures import ThreadPoolExecutor

    from ettprobe.analysis import Analysis
    from ettprobe.journal.search import URLS_AT_ONCE, distinct
    from ettprobe.ledger.fleet import Unreadable
    from ettprobe.ledger.windows import Period

    now, folders = time.time(), distinct(places)
    window = period and Period(*period.bounds(now))

    def read(place: Path | str) -> "list[Report] | str":
        try:
            reports = Analysis(place).reports(now, brief=True, period=window)
        except Exception as error:
            return location.why_unreadable(place, error)
        finally:
            line.advance()
        for report in reports:  # they can name files that are no valid Unicode
            report.warnings = [clean(warning, 1000) for warning in report.warnings]
        return reports

    with progress.reading("runs", len(folders)) as line, ThreadPoolExecutor(URLS_AT_ONCE) as pool:
        each = map if all(isinstance(place, Path) for place in places) else pool.map
        results = dict(zip(folders, each(read, folders.values()), strict=True))
    return (
        {folder: result for folder, result in results.items() if not isinstance(result, str)},
        [Unreadable(folder, why) for folder, why in results.items() if isinstance(why, str)],
    )
