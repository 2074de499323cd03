"""Ranks that keep the whole job waiting: for their data, or for their own work."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ettprobe.diagnosis.throttling import throttling
from ettprobe.journal.reader import Journal
from ettprobe.ledger.attribution import Account
from ettprobe.ledger.fold import Fold
from ettprobe.ledger.paces import SLICES, Spread, Work
from ettprobe.ledger.report.ranks import Straggler
from ettprobe.ledger.spans import Floats, Ints
from ettprobe.ledger.timeline import Timeline

MIN_STEPS = 8
MIN_SLOWER_BY = 0.05  # cards of one kind differ by a few percent
MIN_SHARE_OF_STEPS = 0.02
STANDARD_ERRORS = 3.2
# Of the stretches in which the others were the slow ones, so that slow turns name nobody.
TIMES_THE_OTHERS = 3.0
FALSE_ALARMS = 0.001  # at most, by Hoeffding's bound, from counting the steps that a rank is behind
GARBAGE = "garbage collection"


def stragglers(timeline: Timeline, monitors: list[Journal]) -> list[Straggler]:
    """A rank that moves to another host is another straggler."""
    found: dict[tuple[int, str, str], Straggler] = {}
    for attempt, slow in zip(timeline.run.attempts, timeline.of_accounts(_of), strict=True):
        for one in slow:
            host = attempt.journals[one.rank].process.host
            total = Straggler(one.rank, one.kind, 0.0, host)
            total = found.setdefault((one.rank, one.kind, host), total)
            if one.seconds > total.seconds:
                total.slower_by = one.slower_by
            total.seconds += one.seconds
            total.reason = total.reason or one.reason
            if total.reason is None and one.kind == "compute":
                total.reason = throttling(attempt, one.rank, monitors)
    return [found[key] for key in sorted(found)]


def exposed_communication(timeline: Timeline) -> float | None:
    """The seconds of the steps in which even the last rank to arrive waited for a collective."""
    seconds = None
    for account in timeline.accounts:
        works = _works(account.attempt.fold) if account.attempt.fold else []
        if stepping := sum(work.stepping for work in works):
            share = sum(work.exposed for work in works) / stepping
            seconds = (seconds or 0.0) + share * account.total(None)
    return seconds


def _of(account: Account) -> list[Straggler]:
    fold = account.attempt.fold
    if fold is None or len(fold.progress) < 2 or fold.steps < MIN_STEPS:
        return []
    return fold.memo.get(
        "stragglers", fold.version, lambda: [*_slow_loaders(fold), *_slow_workers(fold)]
    )


def _works(fold: Fold) -> list[Work]:
    return [block.paces.work for block in fold.blocks if block.paces.work]


def _waiting(fold: Fold) -> float:
    """The typical rank's waits for data. They are a part of its own time."""
    return sum(block.paces.waiting for block in fold.blocks)


def _slow_loaders(fold: Fold) -> Iterator[Straggler]:
    spreads = [block.paces.data for block in fold.blocks if block.paces.data]
    stepping = fold.total(None, 0, fold.steps)
    busy = (sum(work.busy for work in _works(fold)) or stepping) + _waiting(fold)
    for rank, beyond in _slow_ranks(spreads).items():
        delays = sum(block.delays.get(rank, 0.0) for block in fold.blocks)
        cost = beyond if rank == fold.lead_rank else min(beyond, delays)
        if beyond > MIN_SLOWER_BY * busy > 0 and cost > MIN_SHARE_OF_STEPS * stepping:
            yield Straggler(rank, "data", cost, slower_by=beyond / busy)


def _slow_workers(fold: Fold) -> Iterator[Straggler]:
    works = _works(fold)
    busy, stepping = sum(work.busy for work in works), sum(work.stepping for work in works)
    if sum(work.samples for work in works) < MIN_STEPS or busy <= 0:
        return
    busy, stepping = busy + _waiting(fold), stepping + _waiting(fold)
    least = max(MIN_SLOWER_BY * busy, MIN_SHARE_OF_STEPS * stepping)
    found = (*_steadily_slow(works).items(), *_slow_ranks([w.spread for w in works]).items())
    slow = {rank: seconds for rank, seconds in found if seconds > least}
    collecting: dict[int, float] = defaultdict(float)
    for work in works if slow else ():
        beyond = work.collecting - _typical(work.collecting)
        for rank, seconds in zip(work.spread.ranks.tolist(), beyond.tolist(), strict=True):
            collecting[rank] += seconds
    for rank, seconds in slow.items():
        # They are waited for at the same time, so they share the cost of the slowest.
        cost = seconds * max(slow.values()) / sum(slow.values())
        reason = GARBAGE if collecting[rank] > seconds / 2 else None
        yield Straggler(rank, "compute", cost, slower_by=seconds / busy, reason=reason)


def _steadily_slow(works: list[Work]) -> dict[int, float]:
    """Those that are behind in most steps. A few long pauses of any rank would hide their mean."""
    ranks, rows = _rows([work.spread for work in works])
    behind = np.bincount(rows, np.concatenate([work.behind for work in works]))
    seconds = np.bincount(rows, np.concatenate([work.steadily for work in works]))
    samples = sum(work.samples for work in works)
    by_chance = samples / 2 + math.sqrt(samples / 2 * math.log(len(ranks) / FALSE_ALARMS))
    slow = (behind > by_chance) & (behind > TIMES_THE_OTHERS * (samples - behind))
    return dict(zip(ranks[slow].tolist(), seconds[slow].tolist(), strict=True))


def _slow_ranks(spreads: list[Spread]) -> dict[int, float]:
    """Those that are slower than the typical rank beyond chance, and by how many seconds."""
    if not spreads:
        return {}
    ranks, seconds, slices, variance = _joined(spreads)
    sums = slices.sum(axis=1)
    is_sure = sums - _typical(sums) > STANDARD_ERRORS * np.sqrt(variance)
    lagged = np.maximum(slices - _typical(slices), 0).sum(axis=1)
    # The middle one of the others, for a rank that lags more than they do.
    others = np.sort(lagged)[(len(lagged) - 1) // 2]
    slow = is_sure & (lagged > TIMES_THE_OTHERS * others)
    beyond = seconds - _typical(seconds)
    return dict(zip(ranks[slow].tolist(), beyond[slow].tolist(), strict=True))


def _joined(spreads: list[Spread]) -> tuple[Ints, Floats, Floats, Floats]:
    """The blocks of an attempt, in as many slices as one block has."""
    ranks, rows = _rows(spreads)
    seconds = np.bincount(rows, np.concatenate([spread.seconds for spread in spreads]))
    variance = np.bincount(rows, np.concatenate([spread.variance for spread in spreads]))
    heights, widths = np.array([spread.slices.shape for spread in spreads]).T
    # For each number of each block: its row, and its column were the blocks side by side.
    lengths = widths.repeat(heights)
    shifts = (widths.cumsum() - widths).repeat(heights) - (lengths.cumsum() - lengths)
    columns = np.arange(lengths.sum()) + shifts.repeat(lengths)
    cells = rows.repeat(lengths) * SLICES + columns * SLICES // widths.sum()
    values = np.concatenate([spread.slices.ravel() for spread in spreads])
    slices = np.bincount(cells, values, len(ranks) * SLICES).reshape(-1, SLICES)
    return ranks, seconds, slices, variance  # type: ignore[return-value]


def _rows(spreads: list[Spread]) -> tuple[Ints, Ints]:
    """All their ranks, and the place among those of each block's ranks in turn."""
    return np.unique(np.concatenate([spread.ranks for spread in spreads]), return_inverse=True)


def _typical(by_rank: Floats) -> Floats:
    """The lower median, so that of two ranks it is the faster."""
    return np.sort(by_rank, axis=0)[(len(by_rank) - 1) // 2]  # type: ignore[no-any-return]
