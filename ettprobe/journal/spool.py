"""A spool: the private local folder that stands in for a run's while the monitor uploads."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path

from ettprobe.journal import location
from ettprobe.journal.disk import DISK

STREAM_FILE = "stream"  # names the stream whose every record is also in this spool
REQUEST = ".request"
POLL_SECONDS = 0.02


def folder(where: Path | str, root: Path | None) -> Path:
    """This host's spool for a run. It has the run's name, and is a run's folder itself."""
    # Not the real path: a trainer must not ask a file system that may hang.
    place = os.path.abspath(where) if isinstance(where, Path) else where
    name = location.run_name(where).encode()[:200].decode(errors="ignore").replace("..", "_")
    return location.private_folder(root) / location.host_key(place) / (name or "run")


def lock_file(spool: Path) -> Path:
    """Its uploader's. Beside it: jobs that share a spool may have different temporary folders."""
    return spool.parent.with_suffix(".upload")


def is_orphaned(spool: Path, starting: bool = False) -> bool:
    """Whether no uploader is at work. While one may be `starting`, only a killed one counts.

    Any other deletes the lock's file as it ends.
    """
    try:
        with open(lock_file(spool), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)  # a fork may have copied it meanwhile
    except FileNotFoundError:
        return not starting
    except OSError:
        return False
    return True


def has_records(spool: Path) -> bool:
    return any(map(DISK.size, location.event_files(spool)))


def stream_of(spool: Path) -> str | None:
    try:
        return (spool / STREAM_FILE).read_text(errors="replace") or None
    except OSError:
        return None


def hand_over(
    spool: Path, seconds: float, patience: float = 0.0, remind: Callable[[], None] | None = None
) -> bool:
    """Asks whichever monitor uploads the spool to do so now, and says if it has in time.

    The monitor deletes the request when it is done, or writes in it that the store refuses.
    `remind` is called once, if there is no answer within `patience`.
    """
    request, began = spool / (os.urandom(6).hex() + REQUEST), time.monotonic()
    try:
        request.touch()
        while not request.stat().st_size and (waited := time.monotonic() - began) < seconds:
            if remind is not None and waited > patience:
                remind()
                remind = None
            time.sleep(POLL_SECONDS)
    except FileNotFoundError:
        return True
    except OSError:
        return False
    with contextlib.suppress(OSError):
        request.unlink()
    return False


def requests(spool: Path) -> list[Path]:
    try:
        return [spool / name for name in os.listdir(spool) if name.endswith(REQUEST)]
    except FileNotFoundError:
        return []


def answer(request: Path, stored: bool) -> None:
    with contextlib.suppress(FileNotFoundError):
        if stored:
            request.unlink()
        else:
            os.truncate(request, 1)


def left_behind(where: Path | str, spool: Path) -> str:
    return (
        f"not all of the journal has reached {where}; it is kept in {spool},"
        " and this run's next monitor on this host uploads it"
    )
