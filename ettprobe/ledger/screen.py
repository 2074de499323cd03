"""Keeps from the ledger what no process can have recorded: a journal has no checksums."""

import functools
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ettprobe.journal.events import End, Event, Exited, NameType, Process, Rank, Ready, Watching
from ettprobe.journal.reader import Journal, Rows
from ettprobe.journal.rows import BEAT, DECLARED_FLOPS, FIRST_NAMED, LAG, OPEN, STEP
from ettprobe.ledger.spans import Floats, Spans, all_of

LONGEST_LIFE_SECONDS = 1e8  # three years
LATEST_DATE = 2.0**33
SLACK_SECONDS = 60.0  # rows are only roughly in the order of their times
UNWRITTEN_SECONDS = 1.5  # a heartbeat is due several times in this
MOST_RANKS = 1 << 24
MOST_FLOPS, MOST_TOKENS = 1e24, 1e12  # in one step
_STEP_FIELDS = ("steps", "step", "optimizer_step")
_LIMITS: dict[str, tuple[float, float]] = {"rank": (0, MOST_RANKS)}
_LIMITS |= dict.fromkeys(_STEP_FIELDS, (0, MOST_TOKENS))

_KINDS = 1 << 16
_TIMED, _OPEN, _COUNT, _FLOPS = range(1, 5)

Mask = NDArray[np.bool_]


def is_sound(process: Process) -> bool:
    return (
        abs(process.t) < 10 * LONGEST_LIFE_SECONDS and 0 < process.t + process.epoch < LATEST_DATE
    )


class _Kinds(NamedTuple):
    """Tables by kind of row. The last entry stands for all higher kinds, so `take` must clip."""

    span: Mask
    count: Mask  # type: ignore[assignment]
    gauge: Mask
    free: Mask  # it may hold any numbers
    role: NDArray[np.uint8]  # else this says which


class Screened(Journal):
    """A journal less its absurd events. It knows when its rows end, and so which are absurd."""

    def __init__(self, raw: Journal) -> None:
        self.path, self.process, self.names = raw.path, raw.process, raw.names
        self.events = {}
        self.row_count = self.damaged_lines = self.event_bytes = 0
        self.last_record = self.last_row = raw.process.t
        self._raw = raw
        self._absurd: dict[type, int] = {}
        self.kinds = _tables(())

    def rows(self, start: int, count: int) -> Rows:
        return self._raw.rows(start, min(count, self.row_count - start))

    def refresh(self) -> None:
        """Catches up with the journal, which its reader has refreshed."""
        raw = self._raw
        if self.event_bytes < raw.event_bytes:
            self.event_bytes = raw.event_bytes
            for type, events in raw.events.items():
                self._take(type, events)
            self.kinds = _tables(tuple(self.names.items()))
            self.damaged_lines = raw.damaged_lines + sum(self._absurd.values())
        known, self.row_count = self.row_count, raw.row_count
        if known < self.row_count:
            self._find_last_row(known)
            self.last_record = max(self.last_record, self.last_row)

    @property
    def unwritten_seconds(self) -> float:
        """How long before the recording ended its rows break off, if they do."""
        end, began = self.last(End), self.last(Ready) or self.process
        missing = end.t - max(self.last_row, began.t) if end else 0.0
        return missing if missing > UNWRITTEN_SECONDS else 0.0

    def holds(self, times: Any, slack: float = SLACK_SECONDS) -> Any:
        """Of one time, or of each in an array."""
        return (times >= self.process.t - SLACK_SECONDS) & (times <= self.last_record + slack)

    def unsound_spans(self, spans: Spans) -> Mask | None:
        """None if all make sense."""
        sound = self.holds(spans.starts) & self.holds(spans.ends)
        return None if all_of(sound) else ~sound

    def unsound_others(self, rows: Spans) -> Mask | None:
        """The same for rows that are neither spans nor steps."""
        a, b, kinds = rows
        times = self.process.t - SLACK_SECONDS, self.last_record + SLACK_SECONDS
        tables = self.kinds
        limits = _limits(times, self.row_count).take(tables.role.take(kinds, mode="clip"), axis=1)
        sound = (a >= limits[0]) & (a <= limits[1]) & (b >= limits[2]) & (b <= limits[3])
        sound |= tables.free.take(kinds, mode="clip")
        return None if all_of(sound) else ~sound

    def _take(self, type: type[Event], events: list[Any]) -> None:
        kept = self.events.setdefault(type, [])
        # What a watcher says of another process can be older than the watcher.
        before = LONGEST_LIFE_SECONDS if type in (Watching, Exited) else SLACK_SECONDS
        earliest, latest = self.process.t - before, self.process.t + LONGEST_LIFE_SECONDS
        numbers = _numbers(type)
        for event in events[len(kept) + self._absurd.get(type, 0) :]:
            if earliest <= (t := event.t) <= latest and _makes_sense(event, numbers):
                kept.append(event)
                if t > self.last_record:
                    self.last_record = t
            else:
                self._absurd[type] = self._absurd.get(type, 0) + 1

    def _find_last_row(self, known: int) -> None:
        """Goes back to a step or a heartbeat. No row is much later than those that follow it."""
        until, size, end, tables = self.row_count, 64, self.last(End), self.kinds
        limit = end.t + SLACK_SECONDS if end else self.process.t + LONGEST_LIFE_SECONDS
        while until > known:
            start = max(until - size, known)
            rows = self.rows(start, until - start)
            kinds = rows["kind"].astype(np.intp)
            is_gauge = tables.gauge.take(kinds, mode="clip")
            times = np.where(is_gauge, rows["a"], rows["b"])
            in_order = (kinds == STEP) | (kinds == BEAT)
            timed = in_order | is_gauge | tables.span.take(kinds, mode="clip")
            timed &= (times >= self.process.t) & (times <= limit)
            following = np.minimum.accumulate(np.where(timed & in_order, times, np.inf)[::-1])[::-1]
            sound = timed & (times <= following + SLACK_SECONDS)
            self.last_row = float(times.max(where=sound, initial=self.last_row))
            if np.count_nonzero(timed & (in_order | is_gauge)):
                return
            until, size = start, min(size * 16, 1 << 18)


@functools.lru_cache(maxsize=64)  # a job's ranks have the same names
def _tables(names: tuple[tuple[int, tuple[NameType, str]], ...]) -> _Kinds:
    named = {kind: name for kind, name in names if LAG < kind < _KINDS}
    size = max([FIRST_NAMED, *named]) + 2  # small, as each host's monitor has tables of its own
    span, count, gauge, free = np.zeros((4, size), bool)
    tables = _Kinds(span, count, gauge, free, np.zeros(size, np.uint8))
    for kind, (type, name) in named.items():
        getattr(tables, type)[kind] = True
        if type == "count":
            tables.role[kind] = _FLOPS if name.startswith(DECLARED_FLOPS) else _COUNT
    free[:] = gauge
    free[LAG + 1 : FIRST_NAMED] = True  # left to later releases
    tables.role[[LAG, BEAT, OPEN]] = _TIMED, _TIMED, _OPEN
    return tables


def _limits(times: tuple[float, float], rows: int) -> Floats:
    """The least and the most of `a`, and of `b`, by role. An unknown kind allows none."""
    counts = [(-rows, rows, 0, most) for most in (MOST_TOKENS, MOST_FLOPS)]
    return np.array([(1, 0, 1, 0), (*times, *times), (*times, 0, _KINDS - 1), *counts]).T


@functools.cache
def _numbers(type: type[Event]) -> list[tuple[str, float, float]]:
    """The fields other than `t` that hold numbers, with their limits."""
    fields = msgspec.structs.fields(type)[1:]
    names = [f.name for f in fields if "int" in str(f.type) or "float" in str(f.type)]
    return [(name, *_LIMITS.get(name, (-MOST_FLOPS, MOST_FLOPS))) for name in names]


def _makes_sense(event: Event, numbers: list[tuple[str, float, float]]) -> bool:
    for name, least, most in numbers:
        value = getattr(event, name)
        if type(value) is int or type(value) is float:
            if not least <= value <= most:
                return False
        elif value and not all(least <= one <= most for one in _within(value)):
            return False
    return type(event) is not Rank or event.rank < event.world_size <= MOST_RANKS


def _within(field: Any) -> list[float]:
    values = field.values() if isinstance(field, dict) else field if isinstance(field, list) else ()
    return [value for value in values if isinstance(value, (int, float))]
