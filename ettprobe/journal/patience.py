"""How long a job waits for storage that fails: a little at its start, and once at its end.

A rank, its agent and the launcher end one after another. The first that meets trouble leaves a mark
for the others, so that their waits do not add up.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ettprobe.journal import location
from ettprobe.journal.disk import DISK
from ettprobe.journal.events import Process
from ettprobe.journal.text import plain

START_SECONDS = 1.0
AGAIN_SECONDS = 0.1  # at the end, for a folder that another process of the job gave up on
MARK_SECONDS = 10.0  # for how long that holds, and beyond it while the same hang lasts
HUNG, UNWRITTEN, UNSENT = "hung", "unwritten", "unsent"


def answers(call: Callable[[], object], seconds: float = START_SECONDS) -> bool:
    """Whether `call` returned in time. What it raises in time is raised here."""
    raised: list[Exception] = []

    def attempt() -> None:
        try:
            call()
        except Exception as error:
            raised.append(error)

    thread = threading.Thread(target=attempt, name="ettprobe-check", daemon=True)
    # It may be left behind, and must then take no signal that another thread waits for.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    thread.join(seconds)
    if raised:
        raise raised[0]
    return not thread.is_alive()


def wait_at_exit(writer: threading.Thread, process: Process, seconds: float) -> bool:
    """Whether the writer's thread ended in time."""
    writer.join(AGAIN_SECONDS)
    if writer.is_alive() and trouble(process) != HUNG:
        writer.join(seconds - AGAIN_SECONDS)
    written = not writer.is_alive()
    if process.role == "launcher":
        with contextlib.suppress(OSError):
            _mark(process).unlink()
    elif not written:
        note_trouble(process, HUNG)
    return written


def note_trouble(process: Process, what: str) -> None:
    if process.launch and process.role in ("rank", "agent"):
        with contextlib.suppress(OSError):
            _mark(process).write_text(what)


def trouble(process: Process) -> str | None:
    """What a process of the same launch met as it ended, a moment ago."""
    with contextlib.suppress(OSError):
        mark = _mark(process)
        if time.time() - mark.stat().st_mtime < MARK_SECONDS + DISK.longest_wait():
            return mark.read_text() or HUNG  # empty while another rank writes it
    return None


def silence(run: Path) -> str:
    return f"{plain(str(run))} does not answer, so the last records may be missing"


def _mark(process: Process) -> Path:
    name = location.host_key(str(process.launch)) + ".trouble"
    return location.make_private_folder(location.MEMORY) / name
