"""Reads one rank's rows, a block of steps at a time, so that memory stays bounded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ettprobe.journal.reader import Rows
from ettprobe.journal.rows import FIXED_SPANS, LAG, OPEN, STEP
from ettprobe.ledger.screen import Screened
from ettprobe.ledger.spans import NONE, Floats, Ints, Spans, all_of, flatten

BLOCK_STEPS = 16384
# Lags and trailing counts are written a little after the step that they are about.
LOOKAHEAD_ROWS = 2048
NEIGHBOURS = 10  # on each side of a step: the usual length follows a batch size that changes
MOST_ROWS_GUESSED = 16  # for a step
DISORDER_SECONDS = 1.0
_WAITS = [FIXED_SPANS["data_wait"], FIXED_SPANS["first_batch"]]

# An amount in each step of a block: one number where it never changes.
PerStep = float | Floats


class Cursor(NamedTuple):
    row: int = 0
    end: float = -np.inf  # of the step before
    counts: Mapping[int, float] = {}  # by kind, as they stood in the step before
    rows_a_step: float = 3.0  # to guess how many to read


@dataclass
class Chunk:
    journal: Screened
    cursor: Cursor
    starts: Floats
    ends: Floats
    spans: Spans  # flat, from the step before the first to the last
    rows_used: int
    complete: bool  # no later row can change it
    head: Spans = NONE  # before the rank's first step
    tail: Spans = NONE  # after the last step, in a chunk that has the rank's last rows
    nested: Spans = NONE  # all three, one inside another, if asked for
    following: Floats = field(default_factory=lambda: NONE.ends)  # lengths of the next few steps
    open_kind: int | None = None  # of the innermost span that never ended
    damaged: bool = False
    changes: dict[int, tuple[Floats, Floats]] = field(default_factory=dict)

    @cached_property
    def phases(self) -> dict[int, tuple[Floats, Floats]]:
        """By kind: when each of `spans` ends, and its length."""
        by_kind = self.spans.by_kind().items()
        return {kind: (ends, ends - starts) for kind, (starts, ends) in by_kind}

    def seconds_in(self, kind: int) -> float:
        return float(self.phases[kind][1].sum()) if kind in self.phases else 0.0

    def name(self, kind: int) -> str:
        return self.journal.names.get(kind, ("span", "other"))[1]

    def counts(self, first: int, steps: int) -> dict[int, PerStep]:
        """By kind. The latest amount holds on, also past this rank's last recorded step."""
        amounts: dict[int, PerStep] = dict(self.cursor.counts)
        for kind, (indices, values) in self.changes.items():
            if indices[-1] <= first:  # as for most counts, which are said once
                amounts[kind] = float(values[-1])
                continue
            at = np.clip(indices - first, 0, steps).astype(np.intp)
            at = np.minimum.accumulate(at[::-1])[::-1]  # a later row overrides an earlier one
            lengths = np.diff(at, prepend=0, append=steps)
            values = np.concatenate(([self.cursor.counts.get(kind, 0.0)], values))
            used = values[lengths > 0]
            amounts[kind] = float(used[0]) if len(used) == 1 else np.repeat(values, lengths)
        return amounts

    def after(self, counts: Mapping[int, PerStep]) -> Cursor:
        last = {k: float(n[-1]) if isinstance(n, np.ndarray) else n for k, n in counts.items()}
        end = float(self.ends[-1]) if len(self.ends) else self.cursor.end
        rows_a_step = min(self.rows_used / max(len(self.ends), 1), MOST_ROWS_GUESSED)
        return Cursor(self.cursor.row + self.rows_used, end, last, rows_a_step)


class _Sorted(NamedTuple):
    """Rows that make sense, by what they are. Those that are no spans keep their `a` and `b`."""

    spans: Spans
    others: Spans  # neither spans nor steps
    inner_spans: int  # how many of each come before the last step
    inner_others: int
    damaged: bool


def read_chunk(journal: Screened, cursor: Cursor, most: int = 0, *, nested: bool = False) -> Chunk:
    """At `most` so many steps, or by default a whole block."""
    rows, kinds, step_rows = _read_rows(journal, cursor, most := most or BLOCK_STEPS)
    used = int(step_rows[-1]) + 1 if len(step_rows) else 0
    full = len(step_rows) == most
    if full:
        rows, kinds = rows[: used + LOOKAHEAD_ROWS], kinds[: used + LOOKAHEAD_ROWS]
    a, b = rows["a"].copy(), rows["b"].copy()  # aligned, which numpy gathers from much faster
    found = _sort(journal, Spans(a, b, kinds), used)
    by_kind = found.others.by_kind()
    on_device = _device_times(*by_kind.get(LAG, NONE[:2]))

    starts, ends, damaged = _ordered(journal, a.take(step_rows), b.take(step_rows))
    starts, ends = on_device(starts), on_device(ends)
    if used and starts[0] < cursor.end:
        starts, ends = np.maximum(starts, cursor.end), np.maximum(ends, cursor.end)
    complete = full and len(rows) == used + LOOKAHEAD_ROWS
    chunk = Chunk(journal, cursor, starts, ends, NONE, used, complete)
    chunk.damaged = damaged or found.damaged
    is_count = journal.kinds.count
    chunk.changes = {kind: some for kind, some in by_kind.items() if is_count[kind]}

    inner, later = found.spans.where(slice(found.inner_spans)), NONE
    last_end = float(ends[-1]) if used else cursor.end
    if used:
        flat = _flat(inner, on_device)
        first = float(starts[0]) if cursor.row == 0 else cursor.end
        chunk.head, chunk.spans = flat.between(cursor.end, first), flat.between(first, last_end)
    if not full and used < len(rows):
        closed = found.spans.where(slice(found.inner_spans, None))
        since = min(b[used - 1], last_end) if used else cursor.end
        rest = found.others.where(slice(found.inner_others, None))
        later, chunk.open_kind = _with_open(closed, rest, since)
        chunk.tail = _flat(later, on_device).between(last_end, np.inf)
    if full:
        later_steps = used + (kinds[used:] == STEP).nonzero()[0][:NEIGHBOURS]
        chunk.following = b[later_steps] - a[later_steps]
    if nested:
        every = inner.then(later)
        chunk.nested = Spans(on_device(every.starts), on_device(every.ends), every.kinds)
    return chunk


def _sort(journal: Screened, rows: Spans, used: int) -> _Sorted:
    is_span = journal.kinds.span.take(rows.kinds, mode="clip")
    parts, inner, damaged = [], [], False
    for keep, check in (
        (is_span, journal.unsound_spans),
        ((rows.kinds != STEP) ^ is_span, journal.unsound_others),
    ):
        at = keep.nonzero()[0]
        part = rows.where(at)
        if (unsound := check(part)) is not None:
            at, part, damaged = at[~unsound], part.where(~unsound), True
        parts.append(part)
        inner.append(int(at.searchsorted(used)))
    return _Sorted(parts[0], parts[1], inner[0], inner[1], damaged)


def final_steps(journal: Screened, cursor: Cursor) -> int:
    """How many of the next block's steps no later row can change."""
    rows, _, step_rows = _read_rows(journal, cursor, BLOCK_STEPS)
    return int(step_rows.searchsorted(len(rows) - LOOKAHEAD_ROWS))


def _read_rows(journal: Screened, cursor: Cursor, most: int) -> tuple[Rows, Ints, Ints]:
    wanted = int(cursor.rows_a_step * most) + 2 * LOOKAHEAD_ROWS
    while True:
        rows = journal.rows(cursor.row, wanted)
        kinds = rows["kind"].astype(np.intp)
        steps = (kinds == STEP).nonzero()[0][:most]
        enough = len(steps) == most and steps[-1] + LOOKAHEAD_ROWS < len(rows)
        if enough or len(rows) < wanted:
            return rows, kinds, steps
        wanted *= 2


def _device_times(queued: Floats, passed: Floats) -> Callable[[Floats], Floats]:
    """A boundary is where the device was done with what had been queued before it."""
    if not len(queued):
        return lambda times: times
    queued = np.maximum.accumulate(queued)
    passed = np.concatenate(([-np.inf], np.maximum.accumulate(passed)))
    return lambda times: np.maximum(times, passed[np.searchsorted(queued, times, "right")])


def _ordered(journal: Screened, starts: Floats, ends: Floats) -> tuple[Floats, Floats, bool]:
    """Steps that follow one another, and whether a row made no sense."""
    if not len(ends):
        return starts, ends, False
    in_order = all_of(ends >= starts) and all_of(starts[1:] >= ends[:-1])
    if in_order and journal.holds(float(starts[0]), 0) and journal.holds(float(ends[-1]), 0):
        return starts, ends, False
    edges = np.column_stack((starts, ends)).ravel()
    edges[~journal.holds(edges, 0)] = np.nan
    # An edge that lies beyond the next two would swallow every step until then.
    edges[:-2][edges[:-2] > np.fmax(edges[1:-1], edges[2:]) + DISORDER_SECONDS] = np.nan
    known = edges[~np.isnan(edges)]
    floor = known[0] if len(known) else journal.process.t
    ordered = np.maximum.accumulate(np.fmax(edges, floor))
    return ordered[::2], ordered[1::2], not np.all(ordered - edges <= DISORDER_SECONDS)


def _with_open(closed: Spans, rows: Spans, since: float) -> tuple[Spans, int | None]:
    """Adds the spans that never ended. They last as long as the attempt does."""
    opens = rows.where((rows.kinds == OPEN) & (rows.starts >= since))
    if not len(opens.kinds):
        return closed, None
    began = zip(opens.starts.tolist(), opens.ends.astype(int).tolist(), strict=True)
    still = sorted(
        set(began) - set(zip(closed.starts.tolist(), closed.kinds.tolist(), strict=True))
    )
    if not still:
        return closed, None
    starts, kinds = zip(*still, strict=True)
    endless = Spans(np.array(starts), np.full(len(still), np.finfo(float).max), np.array(kinds))
    return closed.then(endless), kinds[-1]


def _flat(spans: Spans, on_device: Callable[[Floats], Floats]) -> Spans:
    if not len(spans.kinds):
        return NONE
    if np.count_nonzero(is_eval := spans.kinds == FIXED_SPANS["eval"]):
        evals = spans.where(is_eval)  # validation includes its loader's waits
        spans = spans.where(~(np.isin(spans.kinds, _WAITS) & evals.contain(spans.starts)))
    flat = flatten(spans)
    moved = Spans(on_device(flat.starts), on_device(flat.ends), flat.kinds)
    return flat if moved.starts is flat.starts else moved.lasting()
