"""Makes the live pages: only while somebody looks, and within a share of one core."""

import functools
import threading
import time
import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ettprobe.analysis import Analysis
from ettprobe.journal.location import why_unreadable
from ettprobe.ledger.report import Report

PAGE_SHARE = 0.1  # of a core, for one page
TOTAL_SHARE, BURST_SECONDS = 0.25, 60.0  # for all of them, after so much CPU time at once
FRESH_SECONDS = 1.0
PATIENCE_SECONDS = 5.0  # then a request gets the last page, or word that it is being read
IDLE_SECONDS = 60.0
AT_ONCE, KEPT = 3, 8


class Subject(NamedTuple):
    """A run that has a page."""

    place: Path | str
    spool: Path | None = None
    number: int | None = None
    summary: Report | str | None = None  # for the index; or why it cannot be read
    ended_as: Hashable = None  # while this stays the same, so does the page


class Page(NamedTuple):
    markup: bytes
    tag: str  # changes with the markup
    has_charts: bool = True


@dataclass
class _Slot:
    page: Page | None = None
    asked: float = 0.0
    rested: float = 0.0  # when it may be made again
    ended_as: Hashable = None
    thread: threading.Thread | None = None
    # Not the one that answers scrapes, whose lock a long reading would hold.
    analysis: Analysis | None = None


class Pages:
    def __init__(self, subjects: Callable[[], Mapping[str, Subject]]) -> None:
        """`subjects` gives the runs by name, without reading anything."""
        self._subjects = subjects
        self._slots: dict[Hashable, _Slot] = {}
        self._lock = threading.Lock()
        self._making = 0
        self._paid_until = 0.0  # when the CPU time used so far is within the share

    def get(self, name: str | None) -> Page | None:
        """With no name, the only run's page or else the index. None if there is no such run."""
        subjects = self._subjects()
        if name is None and len(subjects) == 1:
            (name,) = subjects
        if name is None:
            return self._latest(None, None, lambda _: _index(subjects))
        if (subject := subjects.get(name)) is None:
            return None
        # A folder that was made anew holds another run, of which the old analysis knows nothing.
        began = subject.summary.started_at if isinstance(subject.summary, Report) else None
        make = functools.partial(_report, name, subject, len(subjects) > 1)
        return self._latest((name, began, len(subjects) > 1), subject.ended_as, make)

    def forget_idle(self) -> None:
        with self._lock:
            done = [(key, slot) for key, slot in self._slots.items() if slot.thread is None]
            for place, (key, slot) in enumerate(sorted(done, key=lambda one: -one[1].asked)):
                if time.monotonic() > max(slot.asked + IDLE_SECONDS, slot.rested) or place >= KEPT:
                    del self._slots[key]

    def _latest(self, key: Hashable, ended_as: Hashable, make: Callable[[_Slot], Page]) -> Page:
        with self._lock:
            slot = self._slots.setdefault(key, _Slot())
            now = slot.asked = time.monotonic()
            is_final = ended_as is not None and ended_as == slot.ended_as
            due = now >= slot.rested and not is_final
            affordable = self._paid_until - now < BURST_SECONDS / TOTAL_SHARE
            if due and affordable and slot.thread is None and self._making < AT_ONCE:
                job = slot, ended_as, make
                slot.thread = threading.Thread(target=self._make, args=job, daemon=True)
                slot.thread.start()
                self._making += 1
            thread = slot.thread
        if thread is not None:
            thread.join(PATIENCE_SECONDS)
        return slot.page or _reading()

    def _make(self, slot: _Slot, ended_as: Hashable, make: Callable[[_Slot], Page]) -> None:
        try:
            slot.page = make(slot)
            slot.ended_as = ended_as
        except Exception as error:
            slot.page = _notice("Nothing to show yet", why_unreadable("the run", error))
        finally:
            with self._lock:
                now, used = time.monotonic(), time.thread_time()
                slot.rested, slot.thread = now + max(used / PAGE_SHARE, FRESH_SECONDS), None
                self._making -= 1
                self._paid_until = max(self._paid_until, now) + used / TOTAL_SHARE


def _report(name: str, subject: Subject, has_index: bool, slot: _Slot) -> Page:
    from ettprobe.views import html  # late, so that a monitor which nobody looks at stays small

    if isinstance(subject.summary, str):
        return _page(html.notice(name, subject.summary, has_index=has_index))
    analysis = slot.analysis or Analysis(subject.place, live=subject.spool)
    slot.analysis = analysis if subject.ended_as is None else None
    report = analysis.report(time.time(), number=subject.number, detail=True)
    report.run = name
    return _page(html.markup(report, live=True, has_index=has_index))


def _index(subjects: Mapping[str, Subject]) -> Page:
    from ettprobe.views import html

    runs = {name: subject.summary or "" for name, subject in sorted(subjects.items())}
    return _page(html.index(runs))._replace(has_charts=False)


def _notice(title: str, message: str) -> Page:
    from ettprobe.views import html

    return _page(html.notice(title, message))


@functools.cache
def _reading() -> Page:
    return _notice("Reading the run", "This page will show it by itself.")


def _page(markup: str) -> Page:
    encoded = markup.encode()
    return Page(encoded, f"{len(encoded):x}-{zlib.crc32(encoded):x}")
