"""Finds when a script's opening run of imports ends, which is where `launch` ends."""

import sys
import time
import weakref
from typing import Any

# A longer pause between two imports is the script's own work.
PAUSE_SECONDS = 0.25


class ImportWatcher:
    """A finder that finds nothing. Wrapping `__import__` would show in tracebacks and warnings."""

    def __init__(self) -> None:
        self.ended = time.monotonic()
        self._over = False
        self._running: weakref.ref[Any] | None = None

    def start(self) -> None:
        """From now, as the probe's own start-up is no pause of the script's."""
        self.ended = time.monotonic()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        # Some trainers look for a missing module in every step.
        if self._running is not None or (self._over and name != "torch"):
            return
        self._over = name != "torch" and time.monotonic() - self.ended > PAUSE_SECONDS
        if not self._over:
            self._finished(None)
            # Private: importlib keeps a lock for each module, alive as long as its import runs.
            lock = getattr(sys.modules["_frozen_importlib"], "_module_locks", {}).get(name)
            if lock is not None and lock() is not None:
                self._running = weakref.ref(lock(), self._finished)

    def _finished(self, lock: object) -> None:
        self.ended = time.monotonic()
        self._running = None


watcher: Any = ImportWatcher()
