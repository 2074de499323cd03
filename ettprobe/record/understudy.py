"""Replaces a spooled run's monitor or launcher that is gone, as nothing else would upload."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ettprobe.journal import spool
from ettprobe.record import guard, sidecar

if TYPE_CHECKING:
    from ettprobe.record.recorder import Recorder

LOOK_SECONDS = 2.0
START_SECONDS = 30.0  # for the new monitor to take the lock


def stand_by(recorder: Recorder) -> None:
    """Looks from the writer's thread, and once more at the end."""
    journal, settings = recorder.journal, recorder.settings
    if settings.destination is None:
        return
    tick, due = journal.on_tick, time.monotonic() + LOOK_SECONDS
    # A launcher takes the lock at once, and this rank's own monitor only after its imports.
    starting_until = time.monotonic() + START_SECONDS if journal.on_closed else 0.0

    def look() -> None:
        nonlocal due
        if tick is not None:
            tick()
        if (now := time.monotonic()) >= due and "monitor" not in guard.broken:
            due = now + LOOK_SECONDS
            if spool.is_orphaned(settings.dir, now < starting_until) and not journal.is_deleted():
                due = now + START_SECONDS
                try:
                    sidecar.start_monitor(settings)
                except OSError as error:
                    guard.fail("monitor", error)

    def at_the_end() -> None:
        if spool.is_orphaned(settings.dir):
            sidecar.start_uploader(settings)

    journal.on_tick, journal.on_closed = look, journal.on_closed or at_the_end
