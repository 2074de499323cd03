"""The names in a run's folder. A long run has thousands, and they seldom change."""

import os
import threading
import time
from pathlib import Path
from weakref import WeakValueDictionary

from ettprobe.journal import location
from ettprobe.journal.disk import DISK

FEW = 256  # so many are listed in no time
TICK_SECONDS = 1.1  # some file systems keep times in whole seconds
TRUST_SECONDS = 5.0  # and some never change a folder's


class Listing:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._known: tuple[list[str], object, float, float] = [], None, 0.0, 0.0

    def names(self) -> list[str]:
        """Sorted. Never change them."""
        names, stamp, since, listed = self._known
        now, current = time.monotonic(), self._stamp() if len(names) > FEW else None
        if current is None or current != stamp:
            since = now
        elif since + TICK_SECONDS < listed > now - TRUST_SECONDS:
            return names
        fresh = DISK.names(self._run)
        names = names if fresh == names else fresh
        self._known = names, current, since, now  # in one piece, as threads share it
        return names

    def _stamp(self) -> object:
        """Through `open`, which makes NFS ask its server."""
        try:
            with DISK.timed():
                folder = os.open(location.journal_folder(self._run), os.O_RDONLY)
                try:
                    status = os.fstat(folder)
                finally:
                    os.close(folder)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_ctime_ns


_listings: WeakValueDictionary[Path, Listing] = WeakValueDictionary()
_lock = threading.Lock()


def listing_of(run: Path) -> Listing:
    """A monitor's readers share one."""
    with _lock:
        return _listings.setdefault(run, Listing(run))
