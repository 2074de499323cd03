"""Spans as arrays, and the rule that the innermost wins."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]


def all_of(mask: NDArray[np.bool_]) -> bool:
    """A third of the time of `mask.all()`, which a large report calls a million times."""
    return bool(np.count_nonzero(mask) == len(mask))


class Spans(NamedTuple):
    starts: Floats
    ends: Floats
    kinds: Ints

    def where(self, keep: NDArray[np.bool_] | Ints | slice) -> "Spans":
        return Spans(self.starts[keep], self.ends[keep], self.kinds[keep])

    def then(self, more: "Spans") -> "Spans":
        starts, ends = np.append(self.starts, more.starts), np.append(self.ends, more.ends)
        return Spans(starts, ends, np.append(self.kinds, more.kinds))

    def clip(self, start: float, end: float) -> "Spans":
        if not len(self.kinds):
            return self
        first, last = self.starts.min(), self.ends.max()
        if end <= first or last <= start:
            return NONE
        if start <= first and last <= end:
            return self.lasting()
        return Spans(
            np.maximum(self.starts, start), np.minimum(self.ends, end), self.kinds
        ).lasting()

    def between(self, start: float, end: float) -> "Spans":
        """`clip` for flat spans, without looking at each."""
        if not len(self.kinds) or end <= max(start, self.starts[0]):
            return NONE
        if start <= self.starts[0] and self.ends[-1] <= end:
            return self
        low, high = self.ends.searchsorted(start, "right"), self.starts.searchsorted(end)
        starts, ends, kinds = self.where(slice(low, high))
        return Spans(np.maximum(starts, start), np.minimum(ends, end), kinds)

    def lasting(self) -> "Spans":
        """Those that take any time."""
        keep = self.ends > self.starts
        return self if all_of(keep) else self.where(keep)

    def covered(self, times: Floats) -> Floats:
        """Of flat spans: how many seconds they cover up to each time."""
        if not len(self.starts):
            return np.zeros(times.shape)
        lengths = self.ends - self.starts
        total = np.cumsum(lengths)
        edges = np.column_stack((self.starts, self.ends)).ravel()
        return np.interp(times, edges, np.column_stack((total - lengths, total)).ravel())

    def by_kind(self) -> dict[int, tuple[Floats, Floats]]:
        """Starts and ends, lowest kind first. Most are of one kind, so the others are set aside."""
        if not len(self.kinds):
            return {}
        some = self.kinds[:: len(self.kinds) // 5 + 1].tolist()
        common = max(some, key=some.count)
        is_common = self.kinds == common
        if not len(rare := (~is_common).nonzero()[0]):
            return {common: (self.starts, self.ends)}
        found, kinds = {common: (self.starts[is_common], self.ends[is_common])}, self.kinds[rare]
        for kind in np.bincount(kinds).nonzero()[0].tolist():
            at = rare[kinds == kind]
            found[kind] = self.starts[at], self.ends[at]
        return dict(sorted(found.items()))

    def totals(self) -> dict[int, float]:
        sums = np.bincount(self.kinds, self.ends - self.starts)
        kinds = sums.nonzero()[0]
        return dict(zip(kinds.tolist(), sums[kinds].tolist(), strict=True))

    def contain(self, times: Floats) -> NDArray[np.bool_]:
        order = np.argsort(self.starts)
        reach = np.concatenate(([-np.inf], np.maximum.accumulate(self.ends[order])))
        return reach[np.searchsorted(self.starts[order], times, "right")] > times


NONE = Spans(np.empty(0), np.empty(0), np.empty(0, np.intp))


def flatten(spans: Spans) -> Spans:
    """Sorted spans that do not overlap. Each moment goes to the latest-started span over it.

    Spans come in the order in which they ended, so of two that start together the first is inner.
    """
    spans = spans.lasting()
    if all_of(spans.starts[1:] >= spans.ends[:-1]):
        return spans
    spans = spans.where(slice(None, None, -1))
    starts, ends, kinds = spans.where(np.argsort(spans.starts, kind="stable"))
    edges = np.unique(np.concatenate((starts, ends)))
    owners = np.searchsorted(starts, edges[:-1], "right") - 1
    outer = _outer(ends)
    while (over := np.flatnonzero((owners >= 0) & (ends[owners] <= edges[:-1]))).size:
        owners[over] = outer[owners[over]]
    return Spans(edges[:-1], edges[1:], kinds[owners]).where(owners >= 0)


def _outer(ends: Floats) -> Ints:
    """For each span, the latest earlier one that outlasts it, or -1."""
    outer = np.arange(len(ends)) - 1
    while (short := np.flatnonzero((outer >= 0) & (ends[outer] <= ends))).size:
        outer[short] = outer[outer[short]]
    return outer
