"""`ettprobe report`."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ettprobe import settings
from ettprobe.cli import files, options, progress

if TYPE_CHECKING:
    from ettprobe.ledger.report import Report


@click.command("report")
@click.argument("folder", metavar="DIR", type=options.PLACE)
@options.json_option
@click.option("--html", metavar="FILE", type=options.FILE, help="Write a page that works offline.")
@click.option("--trace", metavar="FILE", type=options.FILE, help="Write a trace for Perfetto.")
@click.option(
    "--log",
    "logs",
    metavar="LOG",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The job's output, as evidence of why it failed. May be repeated.",
)
@click.option("--gpu-hour-price", metavar="PRICE", help="Show money too, as in 2.50.")
@options.run_options
@options.period_options
def command(
    folder: str,
    as_json: bool,
    html: str | None,
    trace: str | None,
    gpu_hour_price: str | None,
    **wanted: Any,
) -> None:
    """Show where a run's time went, and what to change. The run may still be going.

    \b
      ettprobe report runs/llama
      ettprobe report runs/llama --last 24h --json
      ettprobe report runs/llama --log slurm-1234.out
      ettprobe report runs/llama --html llama.html --gpu-hour-price 2.50
      ettprobe report runs/llama --trace llama.trace.json
    """
    where, price = settings.DIR.read(folder, "the run's folder"), _price(gpu_hour_price)
    outputs = _outputs({"--html": html, "--trace": trace}, as_json, wanted["logs"])
    with progress.reading(where):
        from ettprobe.analysis import report_of

        report = report_of(where, detail=html is not None, tracks=trace is not None, **wanted)
        contents = {flag: _content(flag, report, price) for flag in outputs}
    for flag, output in outputs.items():
        output.write(contents[flag])
    if any(output.is_stdout for output in outputs.values()):
        return
    _print(report, as_json, price)
    for output in outputs.values():
        files.say(f"wrote {output.name}")


def _price(text: str | None) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (price := float(text.strip().removeprefix("$"))) < 1e12:
            return price
    raise click.UsageError(f"--gpu-hour-price must be a price, as in 2.50 (got {text!r})")


def _outputs(
    names: dict[str, str | None], as_json: bool, logs: tuple[Path, ...]
) -> dict[str, files.Output]:
    outputs = {flag: files.Output(name) for flag, name in names.items() if name is not None}
    taken: dict[object, str] = {Path(os.path.realpath(log)): "--log" for log in logs}
    taken |= {"-": "--json"} if as_json else {}
    for flag, output in outputs.items():
        if (other := taken.setdefault("-" if output.is_stdout else output.path, flag)) != flag:
            shared = "standard output" if output.is_stdout else output.name
            raise click.UsageError(f"{other} and {flag} cannot both use {shared}")
        output.check()
    return outputs


def _content(flag: str, report: "Report", price: float | None) -> bytes:
    import msgspec

    if flag == "--trace":
        from ettprobe.views import trace

        return trace.render(report)
    from ettprobe.views import html

    page = msgspec.structs.replace(report, tracks=msgspec.UNSET)
    return html.render(page, gpu_hour_price=price).encode()


def _print(report: "Report", as_json: bool, price: float | None) -> None:
    import msgspec

    if as_json:  # the same whichever files were asked for
        report = msgspec.structs.replace(report, detail=msgspec.UNSET, tracks=msgspec.UNSET)
        files.show_json(report)
        return
    from ettprobe.views import terminal
    from ettprobe.views.terminal import layout

    files.show(terminal.render(report, layout.console(), price))
