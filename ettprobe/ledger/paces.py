"""How the ranks of one block differ in their own work and in their waits for data."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ettprobe.journal.rows import BLOCKED, COLLECTING
from ettprobe.journal.stall_events import overdue_after
from ettprobe.ledger.chunks import Chunk
from ettprobe.ledger.spans import Floats, Ints, all_of

SLICES = 8
_NO_TRAINING = ("compile", "eval", "checkpoint_save", "checkpoint_load")


class Spread(NamedTuple):
    """For each rank, its seconds beyond a reference that all share."""

    ranks: Ints
    seconds: Floats
    # The same with no step counting for more than its usual length, so that one hang proves
    # nothing: by rank and slice of the block, and the variance of a rank's sum.
    slices: Floats
    variance: Floats


class Work(NamedTuple):
    """From the measured steps, scaled to the block."""

    spread: Spread
    collecting: Floats  # garbage, by rank
    samples: int
    behind: Ints  # by rank: in how many of the samples it was slower than the typical rank
    steadily: Floats  # by rank: its seconds beyond that one, were each step like its median step
    busy: float  # the typical rank
    stepping: float  # the steps, less their waits for data
    exposed: float  # communication that even the last rank to arrive waited for


class Paces(NamedTuple):
    work: Work | None = None
    data: Spread | None = None
    waiting: float = 0.0  # for data, of the typical rank


def take_samples(chunk: Chunk, first: int) -> dict[str, tuple[Ints, Floats]]:
    """Takes them out of the chunk's counts, as they hold for one step only."""
    found = {}
    for kind in [kind for kind in chunk.changes if chunk.name(kind) in (BLOCKED, COLLECTING)]:
        indices, seconds = chunk.changes.pop(kind)
        steps = indices.astype(np.intp) - first
        keep = (steps > 0) & (steps < len(chunk.ends))
        found[chunk.name(kind)] = (steps, seconds) if all_of(keep) else (steps[keep], seconds[keep])
    return found


class PaceFold:
    """Takes the lead first, and keeps of each rank only its measured steps."""

    def __init__(self, steps: int, usual: float) -> None:
        self._steps, self._usual = steps, usual
        self._edges = _edges(steps)
        self._lead_waits: Floats | float = 0.0
        self._waits: dict[int, tuple[float, Floats, float]] = {}
        self._measured: dict[int, tuple[Ints, Floats, Floats, Floats]] = {}

    def add(
        self,
        rank: int,
        chunk: Chunk,
        phases: Mapping[str, Floats],
        samples: Mapping[str, tuple[Ints, Floats]],
    ) -> None:
        waits = phases.get("data_wait")
        self._add_waits(rank, 0.0 if waits is None else waits, min(len(chunk.ends), self._steps))
        if BLOCKED not in samples:
            return
        at, blocked = samples[BLOCKED]
        keep = at < self._steps
        for name in _NO_TRAINING:
            if name in phases:
                keep &= phases[name].take(at, mode="clip") == 0
        if not all_of(keep):
            at, blocked = at[keep], blocked[keep]
        length = chunk.ends[at] - chunk.ends[at - 1] - (0.0 if waits is None else waits[at])
        collecting = np.zeros(len(at))
        if COLLECTING in samples and len(at):
            steps, seconds = samples[COLLECTING]
            places = np.minimum(at.searchsorted(steps), len(at) - 1)
            collecting[places] = seconds * (at[places] == steps)
        self._measured[rank] = at, length, np.minimum(blocked, length), collecting

    def finish(self) -> Paces:
        beyond = [seconds for seconds, _, _ in self._waits.values()] or [0.0]
        waiting = float(np.sum(self._lead_waits)) + sorted(beyond)[(len(beyond) - 1) // 2]
        return Paces(self._work(), self._data(), waiting)

    def _add_waits(self, rank: int, waits: Floats | float, steps: int) -> None:
        if not self._waits:
            self._lead_waits = waits
        beyond = waits - self._lead_waits
        if not isinstance(beyond, np.ndarray) or not steps:
            self._waits[rank] = 0.0, np.zeros(len(self._edges)), 0.0
            return
        beyond[steps:] = 0  # its journal ends there
        slices, squares = self._sums(beyond)
        seconds = sum(slices.tolist())
        if squares > self._usual**2:  # else none is that large
            slices, squares = self._sums(beyond.clip(-self._usual, self._usual))
        self._waits[rank] = seconds, slices, max(squares - sum(slices.tolist()) ** 2 / steps, 0.0)

    def _sums(self, values: Floats) -> tuple[Floats, float]:
        """By slice, and of their squares."""
        return np.add.reduceat(values, self._edges), float(np.einsum("i,i", values, values))

    def _data(self) -> Spread | None:
        seconds, slices, variance = map(np.array, zip(*self._waits.values(), strict=True))
        if len(seconds) < 2 or not slices.any():
            return None
        variance[0] = _median(variance[1:])  # the lead is the reference
        return Spread(np.array(list(self._waits)), seconds, slices, variance)

    def _work(self) -> Work | None:
        most = statistics.median([len(one[0]) for one in self._measured.values()] or [0])
        ranks = {rank: one for rank, one in self._measured.items() if len(one[0]) > most / 2}
        if len(ranks) < 2:
            return None
        counts = np.bincount(np.concatenate([one[0] for one in ranks.values()]))
        at = np.flatnonzero(counts == len(ranks))
        table = np.empty((3, len(ranks), len(at)))
        for row, (own, *columns) in enumerate(ranks.values()):
            if own.tobytes() != at.tobytes():
                places = own.searchsorted(at)
                columns = [column.take(places, mode="clip") for column in columns]
            table[0, row], table[1, row], table[2, row] = columns
        longest = table[0].max(axis=0)
        usual = float(_median(longest)) if len(at) else 0.0
        plain = longest < overdue_after(usual)  # the others are stalls
        if not plain.any():
            return None
        return self._compare(np.array(list(ranks)), at[plain], table[:, :, plain], usual)

    def _compare(self, ranks: Ints, at: Ints, table: Floats, usual: float) -> Work:
        lengths, blocked, collecting = table
        edges = _edges(len(at))
        sizes = np.diff(edges, append=len(at))
        # A measured step stands for an equal share of the steps in its slice.
        weights = np.repeat(np.diff([0, *at[edges[1:]], self._steps]) / sizes, sizes)
        busy = lengths - blocked
        ordered, middle = np.sort(busy, axis=0), (len(ranks) - 1) // 2
        typical = (ordered[middle] + ordered[len(ranks) // 2]) / 2
        beyond = busy - typical
        clipped = beyond.clip(-usual, usual)
        slices = np.add.reduceat(clipped * weights, edges, axis=1)
        reference = np.argsort(slices.sum(axis=1))[middle]
        variance = (clipped - clipped[reference]).var(axis=1) * float(weights @ weights)
        variance[reference] = _median(np.delete(variance, reference))
        lag = busy - ordered[middle]
        lowest_busy = float(np.sort(busy @ weights)[middle])
        return Work(
            Spread(ranks, beyond @ weights, slices, variance),
            collecting @ weights,
            len(at),
            np.count_nonzero(lag > 0, axis=1),
            _median(lag) * self._steps,
            lowest_busy,
            float(lengths.mean(axis=0) @ weights),
            float(blocked.min(axis=0) @ weights),
        )


def _median(values: Floats) -> Floats:
    """Along the last axis. Sorting takes a fraction of `np.median`'s time."""
    ordered, count = np.sort(values), values.shape[-1]
    return (ordered[..., (count - 1) // 2] + ordered[..., count // 2]) / 2


def _edges(count: int) -> Ints:
    """Where each slice of so many items begins."""
    slices = min(SLICES, count)
    return np.arange(slices) * count // slices
