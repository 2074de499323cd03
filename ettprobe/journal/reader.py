"""Reads journals, also while they grow and when they are cut at any byte."""

import math
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeVar, Union

import msgspec
import numpy as np
from numpy.typing import NDArray

from ettprobe.journal import host_events, location, stall_events  # noqa: F401  (more events)
from ettprobe.journal.disk import DISK
from ettprobe.journal.events import End, Event, Name, NameType, Process
from ettprobe.journal.listing import listing_of
from ettprobe.journal.rows import BEAT, FIXED_SPANS, ROW, ROW_DTYPE, STEP

E = TypeVar("E", bound=Event)
Rows = NDArray[np.void]

# A journal that was silent for this long before the latest rank began is of an earlier attempt.
# It seldom grows, and a long run has thousands, so each reading looks at only a few of them.
OLD_SECONDS, OLD_AT_A_TIME = 120.0, 16
# But where hosts' clocks differ, a live one looks old too. So those that last grew miss no turn.
OLD_EACH_TIME = 8

_DTYPE = np.dtype(ROW_DTYPE)
_FIXED_NAMES: dict[int, tuple[NameType, str]] = {
    kind: ("span", name) for name, kind in FIXED_SPANS.items()
}
_ANY_EVENT: Any = Union[tuple(Event.__subclasses__())]  # noqa: UP007
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_DECODER = msgspec.json.Decoder(_ANY_EVENT)


class _Version(msgspec.Struct):
    format: int


class Files(Protocol):
    def size(self, path: Path) -> int: ...

    def read(self, path: Path, start: int, size: int) -> bytes: ...


class Journal:
    """One process's events, in memory, and its rows, on demand."""

    def __init__(self, path: Path, process: Process, files: Files = DISK) -> None:
        self.path = path
        self.process = process
        self.names = dict(_FIXED_NAMES)
        self.row_count = 0
        self.last_record = process.t
        self.damaged_lines = 0
        self._files = files
        self._rows_path = path.with_suffix(location.ROWS)
        self.events: dict[type, list[Any]] = {}
        self.event_bytes = 0

    def all(self, type: type[E]) -> list[E]:
        return self.events.get(type, [])

    def last(self, type: type[E]) -> E | None:
        events = self.events.get(type)
        return events[-1] if events else None

    def wall(self, t: float) -> float:
        """The Unix time of a time in this journal."""
        return t + self.process.epoch

    def rows(self, start: int, count: int) -> Rows:
        count = min(count, self.row_count - start)
        if count <= 0:
            return np.empty(0, _DTYPE)
        data = self._files.read(self._rows_path, start * ROW.size, count * ROW.size)
        return np.frombuffer(data, _DTYPE, len(data) // ROW.size)

    def refresh(self) -> None:
        # Rows are sized first: they are written last, so all their names can then be read.
        known, self.row_count = self.row_count, self._files.size(self._rows_path) // ROW.size
        self.refresh_events()
        if self.row_count > known:
            self._read_last_time(known)

    def refresh_events(self) -> None:
        if (size := self._files.size(self.path)) > self.event_bytes:
            self.add_events(self._files.read(self.path, self.event_bytes, size - self.event_bytes))

    def add_events(self, data: bytes) -> None:
        """The bytes that follow those already read."""
        whole = data.rfind(b"\n") + 1
        self.event_bytes += whole
        for line in data[:whole].split(b"\n")[:-1]:
            try:
                event = _DECODER.decode(line)
            except _UNREADABLE:
                self.damaged_lines += bool(line.strip())
                continue
            self.events.setdefault(type(event), []).append(event)
            if event.t > self.last_record:
                self.last_record = event.t
            if type(event) is Name:
                self.names[event.kind] = (event.type, event.name)

    def _read_last_time(self, known: int) -> None:
        for kind, a, b in self.rows(max(self.row_count - 64, known), 64)[::-1].tolist():
            type = "span" if kind in (STEP, BEAT) else self.names.get(kind, (None,))[0]
            t = b if type == "span" else a if type == "gauge" else math.nan
            if self.last_record < t < math.inf:
                self.last_record = t
                if kind == STEP:  # what was written before it is no later
                    return


class Journals:
    """The journals whose event files `find` lists."""

    def __init__(
        self, files: Files, find: Callable[[], list[Path]], *, past_end: bool = True
    ) -> None:
        """Without `past_end`, a journal is left alone once its process has recorded its end."""
        self._past_end = past_end
        self.unreadable: set[str] = set()
        self._files, self._find = files, find
        self._paths: list[Path] = []
        self._journals: dict[Path, Journal] = {}
        self._recent: list[Journal] = []
        self._old: deque[Journal] = deque()
        self._last_old: list[Journal] = []
        self._grew: dict[Journal, float] = {}  # when a look at all last found that it had

    def refresh(self) -> list[Journal]:
        paths = self._find()
        if not (self._has_all(paths) and self._refresh_some()):
            self._refresh_all(paths)
        return list(self._journals.values())

    def refresh_if_new(self) -> list[Journal]:
        """Nothing, unless there is a journal that was not read before."""
        return [] if self._has_all(self._find()) else self.refresh()

    def _has_all(self, paths: list[Path]) -> bool:
        return paths == self._paths and len(paths) == len(self._journals) and not self.unreadable

    def _refresh_some(self) -> bool:
        """Says if that was enough: late records come to many old journals at once."""
        turn = [*self._last_old, *islice(self._old, OLD_AT_A_TIME)]
        self._old.rotate(-OLD_AT_A_TIME)
        try:
            for journal in self._recent:
                self._catch_up(journal)
            return not any(map(self._catch_up, turn))
        except OSError:
            return False

    def _catch_up(self, journal: Journal) -> bool:
        """Says if it has grown."""
        before = journal.row_count, journal.event_bytes
        if self._past_end or End not in journal.events:
            journal.refresh()
        return before != (journal.row_count, journal.event_bytes)

    def _refresh_all(self, paths: list[Path]) -> None:
        unreadable, journals, now = set(), {}, time.monotonic()
        for path in paths:
            try:
                if journal := self._journals.get(path):
                    journals[path] = journal
                    if self._catch_up(journal):
                        self._grew[journal] = now
                elif journal := self._open(path):
                    journals[path] = journal
            except (OSError, *_UNREADABLE):
                unreadable.add(path.name)
        self.unreadable, self._paths, self._journals = unreadable, paths, journals
        self._grew = {one: self._grew.get(one, now) for one in journals.values()}
        self._set_old_aside()

    def _set_old_aside(self) -> None:
        ranks = (one for one in self._grew if one.process.role == "rank")
        since = max((one.wall(one.process.t) for one in ranks), default=0.0) - OLD_SECONDS
        old: list[Journal] = []
        self._recent = []
        for one in self._grew:
            (old if one.wall(one.last_record) < since else self._recent).append(one)
        old.sort(key=lambda one: (self._grew[one], one.wall(one.last_record)), reverse=True)
        self._last_old, self._old = old[:OLD_EACH_TIME], deque(old[OLD_EACH_TIME:])

    def _open(self, path: Path) -> Journal | None:
        start = self._files.read(path, 0, 1 << 16)
        if not start:
            return None  # just made
        line = start.partition(b"\n")[0]
        location.check_format(path, msgspec.json.decode(line, type=_Version).format)
        journal = Journal(path, msgspec.json.decode(line, type=Process), self._files)
        journal.add_events(start)
        journal.refresh()
        return journal


class RunJournals(Journals):
    """The journals that processes wrote straight into a run's folder."""

    def __init__(self, run: Path, ranks_on: str | None = None) -> None:
        """With `ranks_on`, only that host's ranks, and each only until it ends."""
        super().__init__(DISK, self._list, past_end=ranks_on is None)
        self.run = run
        self.has_streams = False
        self._ranks_on = ranks_on
        self._names: list[str] = []
        self._listed: list[Path] = []
        self._listing = listing_of(run)

    def _list(self) -> list[Path]:
        if (names := self._listing.names()) != self._names:
            self.has_streams = any(name.endswith(location.STREAM) for name in names)
            self._listed = location.event_files(self.run, self._ranks_on, names)
        self._names = names  # the same strings next time, which compare at once
        return self._listed
