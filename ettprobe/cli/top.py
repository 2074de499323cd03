"""`ettprobe top`."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ettprobe import settings
from ettprobe.cli import files, options, progress

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

    from ettprobe.following import Follower

FOLDER_SECONDS, URL_SECONDS = 1.0, 5.0
KEY_SECONDS = 0.1
PLAIN_LINES = 48


@click.command("top")
@click.argument("folder", metavar="DIR", type=options.PLACE)
@click.option(
    "--every",
    metavar="TIME",
    help="Between frames; into a pipe too. Default: 1s, or 5s for a URL.",
)
@click.option("--once", is_flag=True, help="Print one frame, as into a pipe.")
@click.option("--keep", is_flag=True, help="Go on watching after the run has ended.")
@options.run_options
def command(
    folder: str,
    every: str | None,
    once: bool,
    keep: bool,
    peak_flops: float | None,
    run: int | None,
) -> None:
    """Watch a run live. Press q to leave.

    It waits for a run that has not begun, and ends when the run has finished.
    A pipe gets one plain frame, unless --every asks for more.

    \b
      ettprobe top runs/llama
      ettprobe top runs/llama --once
      ettprobe top s3://bucket/llama --every 1m >> progress.log
    """
    from ettprobe import timespec

    where = settings.DIR.read(folder, "the run's folder")
    seconds = FOLDER_SECONDS if isinstance(where, Path) else URL_SECONDS
    seconds = seconds if every is None else timespec.duration(every, "--every")
    if once and (every or keep):
        raise click.UsageError("--once prints one frame, so it takes no --every or --keep")
    from ettprobe.following import Follower
    from ettprobe.views.terminal import layout

    follower, console = Follower(where, peak_flops, run), layout.console()
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not once:
        _on_screen(follower, console, seconds, keep)
    elif every or keep:
        _in_frames(follower, console, seconds, keep)
    else:
        with progress.reading(where):
            follower.refresh(time.time())
        if follower.trouble:
            raise follower.trouble
        _print(follower, console)


def _print(follower: "Follower", console: "Console", height: int = PLAIN_LINES) -> None:
    from ettprobe.views.terminal import top

    if follower.latest:
        files.show("\n".join(top.fitted(top.frame(*follower.latest, console, height), console)))


def _in_frames(follower: "Follower", console: "Console", seconds: float, keep: bool) -> None:
    from ettprobe.words import moment

    said = None
    with progress.reading(follower.folder):
        follower.refresh(time.time())
    while True:
        if follower.trouble is None and follower.latest:
            files.show(moment(time.time()))
            _print(follower, console)
            files.show("")
            if follower.latest[0].state != "running" and not keep:
                return
        elif str(follower.trouble) != said:
            files.say(f"waiting, as {follower.trouble}")
        said = str(follower.trouble)
        time.sleep(max(seconds, follower.least_pause))
        follower.refresh(time.time())


def _on_screen(follower: "Follower", console: "Console", seconds: float, keep: bool) -> None:
    from ettprobe.cli import screen

    reader, line = _Reader(follower, seconds, keep), progress.Line(str(follower.folder), None)
    reader.start()
    drawn, size = None, os.terminal_size((80, 24))
    with screen.taken_over() as shown, contextlib.suppress(KeyboardInterrupt):
        while reader.is_alive() and not shown.is_quit_within(KEY_SECONDS):
            console.size = size = shown.size()
            if drawn != (reader.readings, size) or not reader.readings or shown.is_blank():
                drawn = reader.readings, size
                shown.show(_lines(follower, console, line))
    if reader.error is not None:
        raise reader.error
    _print(follower, console, size.lines - 1)  # it stays, above the prompt
    if reader.is_alive():  # and a store's threads, which would hold up the exit until it answers
        os._exit(0)


def _lines(follower: "Follower", console: "Console", line: progress.Line) -> list[str]:
    from ettprobe.views.terminal import layout, top

    latest, trouble = follower.latest, follower.trouble
    lines: list[Text] = []
    if trouble is not None:
        waiting = "Out of date" if latest else "Waiting for the run to begin (q leaves)"
        lines += layout.styled(f"{waiting}: {trouble}", "yellow").wrap(console, console.width)
    if latest is not None:
        lines += top.frame(*latest, console, max(console.height - len(lines), 0))
    lines = lines or [layout.dim(line.text(console.width) if line.is_due() else "")]
    return top.fitted(lines[: console.height], console)


class _Reader(threading.Thread):
    """So that keys and resizing are answered during a slow reading."""

    def __init__(self, follower: "Follower", seconds: float, keep: bool) -> None:
        super().__init__(daemon=True)
        self.readings = 0
        self.error: Exception | None = None
        self._follower, self._seconds, self._keep = follower, seconds, keep

    def run(self) -> None:
        follower = self._follower
        try:
            while True:
                follower.refresh(time.time())
                self.readings += 1
                # A failed run may be restarted.
                state = follower.latest[0].state if follower.latest else None
                if state in ("finished", "interrupted") and not self._keep:
                    return
                time.sleep(max(self._seconds, follower.least_pause))
        except Exception as error:
            self.error = error
