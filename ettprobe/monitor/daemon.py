"""The monitor that `track` starts. Nobody stops it, so it ends by itself."""

import contextlib
import os
import signal
import threading
import time
from typing import TYPE_CHECKING

from ettprobe import settings
from ettprobe.journal import identity, location, pulse
from ettprobe.monitor import faults
from ettprobe.monitor.lock import Busy, host_lock
from ettprobe.record.guard import say
from ettprobe.record.sidecar import UPLOAD_SECONDS

if TYPE_CHECKING:
    from ettprobe.monitor.service import Monitor
    from ettprobe.monitor.upload import Uploader

LOCK_SECONDS = 2.0  # for a monitor that is just ending
FIRST_RANK_SECONDS = 3.0
RESTART_SECONDS = 60.0
LAST_SCRAPE_SECONDS = 14.0
OUTAGE_SECONDS = 600.0  # how long the last upload is tried; it keeps nobody waiting
PAUSE_SECONDS = 1.0
WRITE_SECONDS = 0.02  # from a rank's last record until a scrape can see it


def main() -> None:
    faults.install()
    starter = os.getppid()
    faults.guarded("the monitor", lambda: _monitor(_detach(), starter))


def _monitor(chosen: settings.Settings, starter: int) -> None:
    uploader = None
    told_to_end: list[bool] = []
    with contextlib.suppress(Busy), host_lock(chosen.dir, LOCK_SECONDS):
        uploader = _start_uploader(chosen)
        from ettprobe.monitor.service import Monitor  # after the lock: most ranks' monitors lose it

        monitor = Monitor(chosen, say)
        if uploader is not None:  # a scheduler sends it to every process, shortly before SIGKILL
            signal.signal(signal.SIGTERM, lambda *_: told_to_end.append(True))
        lifetime = _Lifetime(monitor, starter)
        monitor.run(lambda: bool(told_to_end) or lifetime.is_over(), threading.Event())
    if uploader is not None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _finish(chosen, uploader, UPLOAD_SECONDS if told_to_end else OUTAGE_SECONDS)


def upload() -> None:
    """Stands in for a monitor that was killed, or that had to exit with records left."""
    chosen = _detach()
    _finish(chosen, _take_over(chosen), OUTAGE_SECONDS)


def _detach() -> settings.Settings:
    if os.fork():
        os._exit(0)  # leaves the trainer no child of ours to wait for
    os.chdir("/")
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # `ettprobe run` blocks them all
    return settings.resolve(say)


def _start_uploader(chosen: settings.Settings) -> "Uploader | None":
    if chosen.destination is None:
        return None
    from ettprobe.monitor.upload import Uploader

    return Uploader(chosen.dir, chosen.destination, say)


def _take_over(chosen: settings.Settings) -> "Uploader | None":
    """None if another uploader is at work."""
    uploader = _start_uploader(chosen)
    return uploader if uploader and uploader.working.wait(LOCK_SECONDS) else None


def _finish(chosen: settings.Settings, uploader: "Uploader | None", seconds: float) -> None:
    """Goes on while the spool has records, unless another uploader takes the lock in a pause."""
    deadline = time.monotonic() + seconds
    while uploader is not None:
        uploader.finish(deadline - time.monotonic())
        if not uploader.close(LOCK_SECONDS) or time.monotonic() > deadline:
            break
        time.sleep(PAUSE_SECONDS)
        uploader = _take_over(chosen)
    os._exit(0)  # a request may hang in one of the driver's threads


class _Lifetime:
    def __init__(self, monitor: "Monitor", starter: int) -> None:
        self._monitor, self._starter = monitor, starter
        pattern = f"*_{starter}_*{pulse.SUFFIX}"
        self._pulses = list(location.private_folder(location.MEMORY).glob(pattern))
        self._idle_since: float | None = None

    def is_over(self) -> bool:
        if self._monitor.journal.is_deleted():
            return True  # a new run in that folder needs the lock and the port
        ranks, scraped = self._monitor.ranks, self._monitor.collector.last_scrape
        if ranks.alive or self._starter_records():
            self._idle_since = None
            return False
        self._idle_since = self._idle_since or time.monotonic()
        idle = time.monotonic() - self._idle_since
        if not ranks.ended:
            return idle > FIRST_RANK_SECONDS
        if ranks.any_failed():
            return idle > RESTART_SECONDS
        written = max(rank.last_record for rank in ranks.ended) + WRITE_SECONDS
        return scraped is None or scraped > written or idle > LAST_SCRAPE_SECONDS

    def _starter_records(self) -> bool:
        """On a full disk its journal is empty, and only its pulse says so."""
        is_alive = identity.process_start(self._starter) is not None
        return is_alive and any(map(os.path.exists, self._pulses))
