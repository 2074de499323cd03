"""`ettprobe compare`."""

import contextlib
import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ettprobe import settings
from ettprobe.cli import files, options, progress
from ettprobe.journal.location import JournalError

if TYPE_CHECKING:
    from ettprobe.diagnosis.compare import Comparison
    from ettprobe.ledger.report import Report

WORSE, ERROR = 1, 2
_GATES = {
    "--max-ett-drop": ("ett", "Points (2pp, or 0.02), or a share of A's ETT (5%)."),
    "--max-mfu-drop": ("mfu", "Points (2pp, or 0.02), or a share of A's MFU (5%)."),
    "--max-start-increase": (
        "time_to_start_seconds",
        "Seconds (30, or 2m), or a share of A's (10%).",
    ),
}


def _gate_options(command: options.F) -> options.F:
    for flag, (figure, help) in reversed(_GATES.items()):
        command = click.option(flag, figure, metavar="LIMIT", help=help)(command)
    return command


@click.command("compare")
@click.argument("a", type=options.FILE)
@click.argument("b", type=options.FILE)
@options.json_option
@_gate_options
@click.option("--run-a", type=int, metavar="N", help="An earlier run in A's folder, from 1.")
@click.option("--run-b", type=int, metavar="N", help="An earlier run in B's folder.")
@options.peak_option
def command(as_json: bool, **given: Any) -> None:
    """Show what changed from run A to run B, and the main cause.

    Each is a run's folder or URL, or a file that `report --json` wrote. The longer
    run is scaled down to the work that the shorter one did.

    It exits 1 if B is worse than a limit allows, and 2 for an error or a limit on a
    figure that is unknown.

    \b
      ettprobe compare runs/before runs/after
      ettprobe report runs/main --json > baseline.json
      ettprobe compare baseline.json runs/pr --max-ett-drop 2pp
    """
    try:
        found = _compare(given)
        with contextlib.suppress(BrokenPipeError):  # for which click would exit 1
            _print(found, as_json)
    except JournalError as error:
        raise click.UsageError(str(error)) from None
    except (click.ClickException, settings.SettingsError):
        raise
    except Exception:  # Python's own status for it is that of a failed gate
        traceback.print_exc()
        sys.exit(ERROR)
    _exit(found)


def _compare(given: dict[str, Any]) -> "Comparison":
    from ettprobe.diagnosis import gates
    from ettprobe.diagnosis.compare import compare

    limits = [
        gates.limit(flag, figure, given[figure])
        for flag, (figure, _) in _GATES.items()
        if given[figure] is not None
    ]
    a, b = (_read(given[side], side, given[f"run_{side}"], given["peak_flops"]) for side in "ab")
    return compare(a, b, limits)


def _read(name: str, side: str, run: int | None, peak_flops: float | None) -> "Report":
    where = settings.DIR.read(name, side.upper())
    if isinstance(where, Path) and os.path.exists(where) and not where.is_dir():
        if run is not None or peak_flops is not None:
            flag = "--peak-flops" if run is None else f"--run-{side}"
            raise click.UsageError(f"{flag} cannot apply to {name}, which is a saved report")
        return _saved(where)
    with progress.reading(where):
        from ettprobe.analysis import report_of

        return report_of(where, peak_flops=peak_flops, run=run, brief=True)


def _saved(path: Path) -> "Report":
    import msgspec

    from ettprobe.ledger.categories import CATEGORIES
    from ettprobe.ledger.report import SCHEMA, Report

    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if isinstance(fields.get("schema"), int) and fields["schema"] > SCHEMA:
            raise JournalError(f"{path} has schema {fields['schema']}: upgrade ettprobe")
        report = msgspec.convert(fields, Report)
    except OSError as error:
        raise JournalError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise JournalError(f"{path} is not what `ettprobe report --json` writes: {error}") from None
    if not report.attempts or not report.seconds.keys() >= set(CATEGORIES):
        raise JournalError(f"{path} lacks attempts or categories that every report has")
    return report


def _print(found: "Comparison", as_json: bool) -> None:
    if as_json:
        files.show_json(found)
        return
    from ettprobe.views.terminal import comparison, layout

    files.show(comparison.render(found, layout.console()))


def _exit(found: "Comparison") -> None:
    for outcome, code in (("failed", WORSE), ("unknown", ERROR)):
        if gates := [gate for gate in found.gates if gate.outcome == outcome]:
            from ettprobe.views.terminal import comparison

            for gate in gates:
                files.say(comparison.gate(gate))
            sys.exit(code)
