"""Appends one process's records to its own two files, from a thread of its own."""

import contextlib
import fcntl
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from ettprobe.journal import location, patience
from ettprobe.journal.disk import DISK
from ettprobe.journal.events import Event, Gap, Name, NameType, Process
from ettprobe.journal.rows import BEAT, FIRST_NAMED, FIXED_SPANS, ROW, STEP
from ettprobe.journal.text import plain

TICK_SECONDS = 0.2
SYNC_SECONDS = 5.0  # other NFS clients see nothing until an fsync
CLOSE_SECONDS = 1.2
MAX_ROW_BYTES = 16 << 20
MAX_EVENTS = 20_000
MAX_NAMES = 4096


class _Deleted(Exception):
    """Making the folder again could break the `rmtree` or `mkdir` of whoever deleted it."""


def describe_error(error: Exception) -> str:
    if isinstance(error, _Deleted):
        return f"the journal in {plain(str(error))} was deleted, so this process goes unrecorded"
    reason = error.strerror if isinstance(error, OSError) else repr(error)
    return f"cannot write the journal ({reason}); training goes on, and writing is tried again"


class _File:
    """Unbuffered, so that a forked child has nothing to write twice."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fd: int | None = None
        self.unwritten = b""

    def write(self) -> None:
        if self.fd is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "ab", buffering=0) as file:
                # From 3 up: in the place of a closed stderr, it would get the job's output.
                self.fd = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)
        while self.unwritten:
            self.unwritten = self.unwritten[os.write(self.fd, self.unwritten) :]

    def sync(self) -> None:
        if self.fd is not None:
            os.fsync(self.fd)
            if self.is_deleted():
                raise _Deleted(self.path.parent.parent)

    def is_deleted(self) -> bool:
        with contextlib.suppress(OSError):
            return self.fd is not None and not os.fstat(self.fd).st_nlink and not self.path.exists()
        return False

    def close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)


class Writer:
    """Callers append packed rows to `rows` and events through `event`. Neither ever blocks.

    Nothing reaches the disk before `start`.
    """

    def __init__(
        self,
        run: Path,
        process: Process,
        on_error: Callable[[Exception], None],
        beat_seconds: float = 0.4,
    ) -> None:
        self.run = run
        self.process = process
        self.rows = bytearray()
        self.on_tick: Callable[[], None] | None = None
        self.on_closed: Callable[[], None] | None = None  # once all is written
        self._events: deque[Event] = deque()
        self._kinds: dict[tuple[NameType, str], int] = {
            ("span", name): kind for name, kind in FIXED_SPANS.items()
        }
        self._on_error = on_error
        self._beat_seconds = beat_seconds
        self._gap: Gap | None = None
        self._taking = threading.RLock()  # never held across I/O
        self._alarm = threading.Lock()
        self._closing = False
        self.on_disk = threading.Event()  # the first lines are
        self._thread: threading.Thread | None = None
        self._files: list[_File] = []
        self._last_row = self._last_sync = 0.0

    @property
    def started(self) -> bool:
        return self._thread is not None

    def is_deleted(self) -> bool:
        """Asks the disk, so it is not for the training thread."""
        return any(file.is_deleted() for file in self._files)

    def is_behind(self) -> bool:
        """After `close`: whether the disk refused the last records."""
        return any(file.unwritten for file in self._files)

    def start(self) -> None:
        stem = location.journal_folder(self.run) / location.new_stem(self.process)
        self._files = [_File(stem.with_suffix(s)) for s in (location.EVENTS, location.ROWS)]
        # In one write with the first line, so that no journal lacks its rank.
        first = [self.process, *(self._events.popleft() for _ in range(len(self._events)))]
        self._files[0].unwritten = b"".join(msgspec.json.encode(one) + b"\n" for one in first)
        self._last_sync = time.monotonic()
        self._thread = threading.Thread(target=self._loop, name="ettprobe-writer", daemon=True)
        self._thread.start()

    def event(self, event: Event) -> None:
        if len(self._events) < MAX_EVENTS:
            self._events.append(event)
        else:
            self._widen_gap(event.t, event.t, 0)
        self.wake()

    def kind(self, type: NameType, name: str) -> int:
        """The kind of row that has this name."""
        kind = self._kinds.get((type, name))
        if kind is None:
            with self._taking:
                if len(self._kinds) >= MAX_NAMES:
                    raise OverflowError(f"more than {MAX_NAMES} names in one journal")
                kind = self._kinds.setdefault((type, name), FIRST_NAMED + len(self._kinds))
                self._events.append(Name(time.monotonic(), kind, type, name))
        return kind

    def wake(self) -> None:
        """Write now, not at the next tick. Cheaper than an Event, and safe in a signal handler."""
        if self._alarm.locked():
            with contextlib.suppress(RuntimeError):
                self._alarm.release()

    def shed(self) -> bool:
        """Drops the buffered rows if the disk has fallen too far behind, and says if it did."""
        if len(self.rows) < MAX_ROW_BYTES:
            return False
        with self._taking:
            dropped = self._take_rows()
            low, high = dropped[:: ROW.size], dropped[1 :: ROW.size]
            # A row is a step where its kind's low byte is STEP and its high byte is 0.
            high = high.translate(b"\0" + b"\xff" * 255)
            merged = int.from_bytes(low, "little") | int.from_bytes(high, "little")
            kinds = merged.to_bytes(len(low), "little")
            if STEP in kinds:
                start = ROW.unpack_from(dropped, kinds.index(STEP) * ROW.size)[1]
                end = ROW.unpack_from(dropped, kinds.rindex(STEP) * ROW.size)[2]
                self._widen_gap(start, end, kinds.count(STEP))
            else:
                self._widen_gap(self._last_row, time.monotonic(), 0)
        return True

    def close(self) -> bool:
        """Writes what is left. Returns False if the disk hangs."""
        self._closing = True
        self.wake()
        if self._thread is None:
            return True
        written = patience.wait_at_exit(self._thread, self.process, CLOSE_SECONDS)
        if written and self.is_behind():
            patience.note_trouble(self.process, patience.UNWRITTEN)
        if written and self.on_closed:
            self.on_closed()
        return written

    def abandon(self) -> None:
        """In a forked child: lets go of the parent's files."""
        self._thread = None
        for file in self._files:
            file.close()

    def _widen_gap(self, start: float, end: float, steps: int) -> None:
        with self._taking:
            old = self._gap or Gap(start, end, 0)
            if steps and not old.steps:
                old = Gap(start, end, 0)  # dropped steps are spread over the gap: keep it tight
            self._gap = Gap(old.t, end if steps or not old.steps else old.until, old.steps + steps)

    def _take_rows(self) -> bytes:
        taken = bytes(self.rows)
        del self.rows[: len(taken)]
        return taken

    def _loop(self) -> None:
        # Events wake it. A process that seldom beats has no rows that are urgent.
        last_tick, pause = 0.0, max(TICK_SECONDS, self._beat_seconds / 4)
        while True:
            closing, now = self._closing, time.monotonic()
            try:
                if self.on_tick and now - last_tick >= TICK_SECONDS:
                    last_tick = now
                    self.on_tick()
                self._flush(now)
            except Exception as error:
                self._on_error(error)
            if closing:
                break
            if not self._closing:
                self._alarm.acquire(timeout=pause)
        for file in self._files:
            with contextlib.suppress(OSError):
                file.close()

    def _flush(self, now: float) -> None:
        events, rows = self._files
        self._write()  # what a full disk left over; while it fails, the bounded buffers fill
        if not self.on_disk.is_set():
            self.on_disk.set()
        with self._taking:
            gap, self._gap = self._gap, None
            taken = self._take_rows()
        if gap:
            self._events.append(gap)
            self._fill(gap, taken)
        elif taken:
            rows.unwritten = taken
        elif now - self._last_row >= self._beat_seconds:
            rows.unwritten = ROW.pack(BEAT, now, now)
        if self._closing:  # so that a reader can tell whole rows from cut ones
            rows.unwritten += ROW.pack(BEAT, now, now)
        if rows.unwritten:
            self._last_row = now
        # Taken after the rows and written before them, so that every row's name precedes it.
        while self._events:
            events.unwritten += msgspec.json.encode(self._events.popleft()) + b"\n"
        self._write()
        if now - self._last_sync >= SYNC_SECONDS:
            self._last_sync = now
            events.sync()
            rows.sync()

    def _fill(self, gap: Gap, then: bytes) -> None:
        """Spreads the dropped steps evenly over the gap, so that later steps keep their numbers."""
        length = (gap.until - gap.t) / max(gap.steps, 1)
        filler = bytearray()
        for i in range(gap.steps):
            filler += ROW.pack(STEP, gap.t + i * length, gap.t + (i + 1) * length)
        self._files[1].unwritten = bytes(filler + then)

    def _write(self) -> None:
        with DISK.timed():
            for file in self._files:
                file.write()
