"""Cuts a spool into segments. Its state is in the spool, so the next monitor can go on."""

import contextlib
from collections.abc import Container
from pathlib import Path

import msgspec

from ettprobe.journal import atomic, location, segments, spool
from ettprobe.journal.disk import DISK
from ettprobe.journal.rows import ROW
from ettprobe.journal.segments import BLOCK, Mark, Part

SEGMENT_BYTES = 8 << 20  # of rows; a backlog goes in several
BUNDLE_BYTES = 32 << 20  # beyond this, the segments are large enough as they are


class _State(msgspec.Struct, frozen=True):
    stream: str
    number: int = 0  # of the next segment
    marks: dict[str, Mark] = {}  # how far each journal has been cut
    block_marks: dict[str, Mark] = {}  # the same, when this block began
    # Cut, and perhaps not stored. Kept, so that a key never gets two different contents.
    pending: dict[str, bytes] = {}
    closed: bool = False


class Cutter:
    """Only the holder of the spool's lock may have one."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "state"
        self._journals = location.journal_folder(folder)
        try:
            self._state = msgspec.msgpack.decode(self._path.read_bytes(), type=_State)
        except (FileNotFoundError, msgspec.DecodeError):
            self._state = _State(location.new_stream())  # readers skip what they get twice

    @property
    def pending(self) -> dict[str, bytes]:
        return self._state.pending

    @property
    def closed(self) -> bool:
        return self._state.closed

    def cut(self, closing: bool) -> bool:
        """Makes the next segment pending, if there is anything new. Says if more is waiting."""
        state, parts, room = self._state, [], SEGMENT_BYTES
        for path in location.event_files(self._folder):
            part = self._growth(path.stem, room)
            room -= len(part.rows)
            parts += [part] if part.events or part.rows else []
        more = room < ROW.size
        last = closing and not more
        if not parts and not (last and state.number):
            return False
        marks = state.marks | {part.name: part.end() for part in parts}
        pending = {segments.key(state.stream, state.number): segments.encode(parts, last)}
        block, block_marks = state.number // BLOCK, state.block_marks
        if (state.number + 1) % BLOCK == 0:
            if bundle := self._between(block_marks, marks):
                pending[segments.bundle_key(state.stream, block)] = segments.encode(bundle, last)
            block_marks = marks
        if not state.number:
            atomic.write(self._folder / spool.STREAM_FILE, state.stream.encode())
        self._save(_State(state.stream, state.number + 1, marks, block_marks, pending, last))
        return more

    def has_news(self) -> bool:
        return any(self._has_grown(path.stem) for path in location.event_files(self._folder))

    def stored(self) -> None:
        self._save(msgspec.structs.replace(self._state, pending={}))

    def clear(self, in_use: Container[str] = ()) -> None:
        """Once the stream is closed and stored, deletes what it holds, and nothing else."""
        if not self.closed or self.pending:
            return
        (self._folder / spool.STREAM_FILE).unlink(missing_ok=True)
        for name in self._state.marks:
            if name not in in_use and not self._has_grown(name):  # else the next stream takes it
                for suffix in (location.EVENTS, location.ROWS):
                    (self._journals / (name + suffix)).unlink(missing_ok=True)
        self._path.unlink(missing_ok=True)
        self._state = _State(location.new_stream())

    def remove_empty_folders(self) -> None:
        with contextlib.suppress(OSError):
            for folder in (self._journals, self._folder, self._folder.parent):
                folder.rmdir()

    def _has_grown(self, name: str) -> bool:
        part = self._growth(name, ROW.size)
        return bool(part.events or part.rows)

    def _growth(self, name: str, room: int) -> Part:
        start = self._state.marks.get(name, Mark())
        # Rows are sized first: they are written last, so all their names can then be read.
        rows_end = min(DISK.size(self._journals / (name + location.ROWS)), start.rows + room)
        events_end = DISK.size(self._journals / (name + location.EVENTS))
        return self._part(name, start, events_end, rows_end)

    def _between(self, starts: dict[str, Mark], ends: dict[str, Mark]) -> list[Part]:
        spans = [(name, starts.get(name, Mark()), end) for name, end in ends.items()]
        if sum(end.rows - start.rows for _, start, end in spans) > BUNDLE_BYTES:
            return []
        grown = ((name, start, end) for name, start, end in spans if start != end)
        return [self._part(name, start, end.events, end.rows) for name, start, end in grown]

    def _part(self, name: str, start: Mark, events_end: int, rows_end: int) -> Part:
        events = self._read(name + location.EVENTS, start.events, events_end)
        rows = self._read(name + location.ROWS, start.rows, rows_end - rows_end % ROW.size)
        return Part(name, start, events[: events.rfind(b"\n") + 1], rows)

    def _read(self, name: str, start: int, end: int) -> bytes:
        return DISK.read(self._journals / name, start, end - start) if end > start else b""

    def _save(self, state: _State) -> None:
        atomic.write(self._path, msgspec.msgpack.encode(state))
        self._state = state
