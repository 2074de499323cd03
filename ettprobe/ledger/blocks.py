"""Attributes one block of an attempt's steps: the lead rank's time, and what the others add."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ettprobe.journal.rows import SLOWED
from ettprobe.journal.stall_events import OVERDUE_FACTOR, OVERDUE_SECONDS, overdue_after
from ettprobe.ledger.categories import Interval, Label, Seconds, label_of
from ettprobe.ledger.chunks import NEIGHBOURS, Chunk, PerStep
from ettprobe.ledger.cuts import Detail
from ettprobe.ledger.paces import PaceFold, Paces, take_samples
from ettprobe.ledger.spans import Floats, Spans, all_of

UNBLOCKED_SHARE = 0.02
LONG_SECONDS = 0.5
BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 100.0, 300.0)


class Overdue(NamedTuple):
    step: int
    excess: float
    end: float


@dataclass
class Block:
    first: int  # the index of its first step in the attempt
    steps: int
    start: float
    end: float
    work: Floats  # of each step: productive if the step is kept, else lost
    usual: float = 0.0
    training_start: float = 0.0
    seconds: Seconds = field(default_factory=Seconds)  # all but `work` and the overdue excess
    overdue: list[Overdue] = field(default_factory=list)
    counts: dict[str, PerStep] = field(default_factory=dict)  # summed over ranks
    long_spans: list[Interval] = field(default_factory=list)
    charged_in_full: float = 0.0  # other ranks' phases, with no unblocked step to compare
    delays: dict[int, float] = field(default_factory=dict)  # data waits that held the job, by rank
    paces: Paces = field(default_factory=Paces)
    # Through its last step from the attempt's first: `seconds`, each count and, under None, `work`.
    seconds_so_far: Seconds = field(default_factory=Seconds)
    sums_so_far: dict[str | None, float] = field(default_factory=dict)
    # The same for the steps' lengths: how many are within each of `BUCKETS`, and then their sum.
    durations_so_far: Floats = field(default_factory=lambda: np.zeros(len(BUCKETS) + 1))
    sums: dict[str | None, float] = field(default_factory=dict)  # of its own steps

    def summary(self) -> "Block":
        """Without the figures of single steps, but for the few that the next block looks at."""
        counts: dict[str, PerStep] = dict.fromkeys(self.counts, np.nan)
        return replace(self, work=self.work[-NEIGHBOURS:].copy(), counts=counts)

    def total(self, name: str | None, low: int, high: int) -> float:
        """The sum of a count, or with no name of `work`, over the block's steps [low, high)."""
        amounts = self.work if name is None else self.counts.get(name, 0.0)
        if isinstance(amounts, np.ndarray):
            return float(amounts[low:high].sum())
        return amounts * (high - low)


class BlockFold:
    """Takes the lead's chunk, then each other rank's in turn, and holds on to none of those."""

    def __init__(self, lead: Chunk, previous: Block | None, lead_rank: int) -> None:
        first = previous.first + previous.steps if previous else 0
        self.lead, self.previous, self.steps = lead, previous, len(lead.ends)
        since = lead.starts[0] if first == 0 else lead.cursor.end
        self.own = lead.ends - lead.starts
        self.gaps = lead.starts - np.concatenate(([since], lead.ends[:-1]))
        if len(lead.spans.kinds):
            at_start, at_end = lead.spans.covered(np.stack((lead.starts, lead.ends)))
            self.own = np.maximum(self.own - (at_end - at_start), 0)
            self.gaps -= at_start - np.concatenate(([0.0], at_end[:-1]))
        self.block = Block(first, self.steps, float(lead.starts[0]), float(lead.ends[-1]), self.own)
        # No closure: the detail outlives this object, and must not hold on to it.
        self._shares: dict[Label, Floats] = defaultdict(partial(np.zeros, self.steps))
        self.detail = Detail(lead, float(since), self._shares)
        self._blocked: dict[str, Floats] = defaultdict(partial(np.zeros, self.steps))
        self._lead_rank = lead_rank
        self._lead_samples = take_samples(lead, first)
        self._paces: PaceFold | None = None
        self._extra: Floats | None = None
        self._names: dict[str, int] = {}
        self._ahead = 0.0  # how far the lead pulled away from a rank, so without waiting for it

    def add_counts(self, chunk: Chunk) -> dict[int, PerStep]:
        counts = chunk.counts(self.block.first, self.steps)
        for kind, amounts in counts.items():
            name = chunk.name(kind)
            self.block.counts[name] = self.block.counts.get(name, 0.0) + amounts
        return counts

    def add_rank(self, rank: int, chunk: Chunk) -> None:
        """Keeps, for each step, the rank that spent most longer in phases than the lead did."""
        theirs = self._by_step(chunk)
        if self._paces is None:
            self._blocked.update(self._by_step(self.lead))
            self._not_blocked = -sum(self._blocked.values(), np.zeros(self.steps))
            self._paces = PaceFold(self.steps, _median(self.lead.ends - self.lead.starts))
            self._paces.add(self._lead_rank, self.lead, self._blocked, self._lead_samples)
        self._paces.add(rank, chunk, theirs, take_samples(chunk, self.block.first))
        if not theirs:
            return
        if self._extra is None:
            self._extra = np.zeros(self.steps)
            self._causes, self._ranks = np.zeros((2, self.steps), np.intp)
        if last := max(min(len(chunk.ends), self.steps) - 1, 0):
            ours, others = (float(one.ends[last] - one.ends[0]) for one in (self.lead, chunk))
            self._ahead = max(self._ahead, others - ours)
        extra = sum(theirs.values(), self._not_blocked)
        if not len(worse := (extra > self._extra).nonzero()[0]):
            return
        excess = [theirs[name][worse] - self._blocked[name][worse] for name in theirs]
        causes = np.array([self._names.setdefault(name, len(self._names)) for name in theirs])
        self._extra[worse], self._ranks[worse] = extra[worse], rank
        self._causes[worse] = causes[np.array(excess).argmax(axis=0)]

    def finish(self, unseen_writes: list[int]) -> None:
        block, lead = self.block, self.lead
        for kind, seconds in lead.spans.totals().items():
            block.seconds[label_of(lead.name(kind))] += seconds
        block.long_spans = long_spans(lead, lead.spans)
        if self._paces is not None:
            block.paces = self._paces.finish()
        typical = self._typical()
        first_length = float(self.own[0])
        if self._extra is not None:
            self._charge_other_ranks(self._extra, typical)
        self._charge_writes([step - block.first for step in unseen_writes], typical)
        self._shares[Label("other")] += np.maximum(self.gaps, 0)
        self._measure(typical)
        self._set_overdue_aside(typical)
        if block.first == 0:
            self._set_warmup_aside(first_length, typical)
        block.seconds.add({label: float(share.sum()) for label, share in self._shares.items()})
        self._sum_up()

    def _sum_up(self) -> None:
        block = self.block
        if self.previous is not None:
            block.seconds_so_far.add(self.previous.seconds_so_far)
            block.sums_so_far.update(self.previous.sums_so_far)
            block.durations_so_far += self.previous.durations_so_far
        block.seconds_so_far.add(block.seconds)
        for name in (None, *block.counts):
            block.sums[name] = block.total(name, 0, self.steps)
            block.sums_so_far[name] = block.sums_so_far.get(name, 0.0) + block.sums[name]

    def _by_step(self, chunk: Chunk) -> dict[str, Floats]:
        """Seconds in each phase, from the end of one step to the end of the next."""
        blocked: dict[str, Floats] = {}
        for kind, (ends, lengths) in chunk.phases.items():
            seconds = _into_steps(chunk.ends, ends, lengths, self.steps)
            name = chunk.name(kind)
            blocked[name] = blocked[name] + seconds if name in blocked else seconds
        return blocked

    def _typical(self) -> NDArray[np.bool_]:
        """The steps that say how long a step takes: not the first, nor one slowed by counting."""
        typical = np.ones(self.steps, bool)
        typical[0] = self.block.first > 0
        unslowed = typical & (np.asarray(self.block.counts.get(SLOWED, 0.0)) == 0)
        return unslowed if unslowed.any() else typical

    def _charge_other_ranks(self, extra: Floats, typical: NDArray[np.bool_]) -> None:
        # Beside a stall any wait is small, so no step counts as longer than most.
        unblocked = typical & (extra <= UNBLOCKED_SHARE * np.minimum(self.own, _median(self.own)))
        usual, usual_gap = 0.0, 0.0
        if unblocked.any():
            usual, usual_gap = _median(self.own[unblocked]), _median(self.gaps[unblocked])
        elif self.previous is not None and not self.previous.charged_in_full:
            usual = self.previous.usual
        elif blocked := float(extra[1:].sum()):
            extra = extra * max(1 - self._ahead / blocked, 0.0)
        # The lead waits for the other rank in a step's collective, or in one between steps.
        in_step = np.minimum(extra, np.maximum(self.own - usual, 0))
        in_gap = np.minimum(extra - in_step, np.maximum(self.gaps - usual_gap, 0))
        self.own -= in_step
        self.gaps -= in_gap
        charged = in_step + in_gap
        if not usual and typical.any():
            self.block.charged_in_full = float(charged[typical].sum())
        for name, cause in self._names.items():
            self._shares[label_of(name)] += charged * (self._causes == cause)
        waited = self._causes == self._names.get("data_wait", -1)
        by_rank = np.bincount(self._ranks[waited], charged[waited])
        self.block.delays = {int(rank): float(by_rank[rank]) for rank in np.flatnonzero(by_rank)}

    def _charge_writes(self, steps: list[int], typical: NDArray[np.bool_]) -> None:
        """After a save into memory, what the step takes beyond the usual is the write."""
        steps = [step for step in steps if 0 <= step < self.steps and step + self.block.first]
        plain = typical.copy()
        plain[steps] = False
        for lengths in (self.own, self.gaps) if steps and plain.any() else ():
            excess = np.maximum(lengths[steps] - _median(lengths[plain]), 0)
            lengths[steps] -= excess
            self._shares[Label("checkpoint_save")][steps] += excess

    def _measure(self, typical: NDArray[np.bool_]) -> None:
        block = self.block
        ordered = np.sort(self.own[typical])
        block.usual = float(ordered[(len(ordered) - 1) // 2] if len(ordered) else self.own[0])
        if self.previous is not None and len(ordered) < NEIGHBOURS:
            block.usual = self.previous.usual
        odd = np.sort(self.own[~typical])
        within = ordered.searchsorted(BUCKETS, "right") + odd.searchsorted(BUCKETS, "right")
        block.durations_so_far[:-1], block.durations_so_far[-1] = within, self.own.sum()

    def _set_overdue_aside(self, typical: NDArray[np.bool_]) -> None:
        block = self.block
        if self.own.max() < OVERDUE_SECONDS:
            return
        before = self.previous.work[-NEIGHBOURS:] if self.previous else np.empty(0)
        own, first = np.concatenate((before, self.own)), block.first - len(before)
        typical = np.concatenate((np.ones(len(before), bool), typical))
        suspects = typical & (own >= max(OVERDUE_FACTOR * own.min(), OVERDUE_SECONDS))
        suspects[: len(before)] = False
        for index in np.flatnonzero(suspects).tolist():
            near = np.arange(max(index - NEIGHBOURS, 0), min(index + NEIGHBOURS + 1, len(own)))
            near = near[typical[near] & (near != index)]
            # Where the length changes for good, the longer side says what is usual.
            sides = (near[near < index], near[near > index])
            samples = [side for side in sides if len(side) >= NEIGHBOURS // 2] or [near]
            usual = min(block.usual, float(own[0]))
            if len(near):
                usual = max(_median(own[sample]) for sample in samples)
            if own[index] >= overdue_after(usual) and not self._lasts(own[index:]):
                end = float(self.lead.ends[index - len(before)])
                block.overdue.append(Overdue(first + index, float(own[index]) - usual, end))
        for step in block.overdue:
            self.own[step.step - block.first] -= step.excess

    def _lasts(self, own: Floats) -> bool:
        """Whether the first of the block's last few steps is like those of the next block."""
        after = np.concatenate((own[1:], self.lead.following))[:NEIGHBOURS]
        is_at_edge = len(own) <= NEIGHBOURS // 2 <= len(after)
        return is_at_edge and own[0] < overdue_after(_median(after))

    def _set_warmup_aside(self, first_length: float, typical: NDArray[np.bool_]) -> None:
        block, lead = self.block, self.lead
        usual = float(np.median(self.own[typical])) if typical.any() else self.own[0]
        warmup = max(float(self.own[0] - usual), 0.0)
        self._shares[label_of("warmup")][0] += warmup
        self.own[0] -= warmup
        inside = lead.spans.clip(block.start, float(lead.ends[0])).totals()
        starting = [k for k in inside if label_of(lead.name(k)).category in ("init", "compile")]
        lead_in = first_length - float(self.own[0]) + sum(inside[kind] for kind in starting)
        block.training_start = block.start + lead_in


def long_spans(chunk: Chunk, spans: Spans, *, early: bool = False) -> list[Interval]:
    spans = spans.where(spans.ends - spans.starts >= LONG_SECONDS)
    return [
        Interval(start, end, label_of(chunk.name(kind), before_training=early).category)
        for start, end, kind in zip(*(column.tolist() for column in spans), strict=True)
    ]


def _into_steps(steps: Floats, ends: Floats, lengths: Floats, count: int) -> Floats:
    """Sums `lengths` by the step that each ends in. `steps` has the steps' ends."""
    late = len(steps) - len(ends)  # the first step's wait for data has another name
    if late in (0, 1) and all_of(steps[:-1] < ends[1 - late :]) and all_of(ends <= steps[late:]):
        missing = np.zeros(max(count - len(steps), 0))
        return np.concatenate((np.zeros(late), lengths, missing))[:count]  # one in each: no search
    return np.bincount(steps.searchsorted(ends), lengths, count)[:count].astype(float, copy=False)


def _median(values: Floats) -> float:
    """The lower one, so that one hang among two steps is not the usual length."""
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle])
