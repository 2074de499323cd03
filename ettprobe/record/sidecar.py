"""Starts the host's monitor from a trainer, and lets it upload before the trainer exits."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

from ettprobe.journal import patience, spool
from ettprobe.journal.events import Process
from ettprobe.record import current, guard
from ettprobe.settings import Settings

# Not `-m`, which would let files in the job's folder shadow the monitor's imports.
_PROGRAM = """\
import sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]
from ettprobe.monitor import daemon
getattr(daemon, sys.argv[2])()"""

UPLOAD_SECONDS = 8.0
ANSWER_SECONDS = 2.0  # after which the monitor may be dead


def start_monitor(settings: Settings) -> None:
    """The new monitor ends at once if the run already has one on this host."""
    if settings.destination is not None and current.recorder is not None:
        journal = current.recorder.journal
        journal.on_closed = lambda: _wait_for_upload(settings, journal.process)
    child = _spawn(settings, "main", subprocess.PIPE)
    threading.Thread(target=_relay, args=(child,), name="ettprobe-relay", daemon=True).start()


def start_uploader(settings: Settings) -> None:
    """A process that only uploads what is left. It ends if another one is at work."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        _spawn(settings, "upload", subprocess.DEVNULL).wait(0.3)


def _wait_for_upload(settings: Settings, process: Process) -> None:
    """A container or an allocation ends with its trainer, and takes the monitor along."""
    if not spool.hand_over(
        settings.dir, UPLOAD_SECONDS, ANSWER_SECONDS, lambda: start_uploader(settings)
    ):
        patience.note_trouble(process, patience.UNSENT)
        guard.say(spool.left_behind(settings.where, settings.dir))


def _spawn(settings: Settings, function: str, stderr: int) -> "subprocess.Popen[bytes]":
    environment = {**os.environ, **settings.environment(), "ETTPROBE_DISABLE": "1"}
    # Its own session, or torchrun's restart kills it. None of the job's descriptors, or it keeps
    # a `| tee` open.
    return subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, str(Path(__file__).parents[2]), function],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        bufsize=0,
        start_new_session=True,
    )


def _relay(child: "subprocess.Popen[bytes]") -> None:
    child.wait()  # at once: the monitor proper is its child, and not ours
    assert child.stderr is not None
    with child.stderr:
        for line in child.stderr:
            if line.startswith(b"ettprobe: "):
                guard.say(line.decode(errors="replace").removeprefix("ettprobe: ").rstrip())
