"""`ettprobe serve`."""

import signal
import sys
import time
from pathlib import Path

import click

from ettprobe import settings
from ettprobe.cli import files, options

# Not the monitors' port, which a job that starts later on this host would find taken.
LISTEN = "127.0.0.1:9389"


@click.command("serve")
@click.argument("folders", metavar="DIR...", nargs=-1, type=options.PLACE)
@click.option("--listen", metavar="HOST:PORT", default=LISTEN, help=f"Default: {LISTEN}.")
@click.option("--every", metavar="TIME", default="15s", help="Between readings. Default: 15s.")
def command(folders: tuple[str, ...], listen: str, every: str) -> None:
    """Serve the metrics and live pages of many runs, from anywhere.

    Each DIR is a run, or a folder or URL with runs below it. New ones are found.

    \b
      ettprobe serve runs/
      ettprobe serve s3://bucket/runs --listen 0.0.0.0:9389
    """
    from prometheus_client import CollectorRegistry

    from ettprobe import timespec
    from ettprobe.monitor import web
    from ettprobe.monitor.pages import Pages
    from ettprobe.monitor.serve import FleetCollector

    if not folders:
        raise click.UsageError("name a folder of runs, as in: ettprobe serve runs/")
    roots = [settings.DIR.read(folder, "DIR") for folder in folders]
    seconds = timespec.duration(every, "--every")
    host, port = _address(listen)
    for root in roots:
        if isinstance(root, Path) and not root.is_dir():
            raise click.ClickException(f"{root} is not a folder")
    collector, registry = FleetCollector(roots, files.say), CollectorRegistry()
    registry.register(collector)
    try:
        web.serve(host, port, registry, Pages(collector.subjects))
    except OSError as error:
        why = error.strerror
        raise click.ClickException(f"cannot listen on {listen} ({why}); see --listen") from None
    files.say(f"serving http://{listen}/metrics, and pages at http://{listen}/")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # PID 1 has no default action
    while True:
        collector.refresh()
        time.sleep(seconds)


def _address(listen: str) -> tuple[str, int]:
    address = settings.Settings(Path(), settings.LISTEN.read(listen, "--listen")).address
    if address is None:
        raise click.UsageError("--listen must be HOST:PORT, since serving is all this does")
    return address
