"""Follows one attempt's rows. Blocks that no later row can change are computed once.

While an attempt is live, what is final of its last block is folded in smaller blocks, which are
joined as they add up. So a reading looks at only a few thousand rows of each rank.
"""

import bisect
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import attrgetter

from ettprobe.journal.events import Options, Save
from ettprobe.journal.rows import FIXED_SPANS
from ettprobe.ledger.blocks import Block, BlockFold
from ettprobe.ledger.categories import Seconds
from ettprobe.ledger.chunks import BLOCK_STEPS, Chunk, Cursor, final_steps, read_chunk
from ettprobe.ledger.cuts import Detail
from ettprobe.ledger.memo import Memo
from ettprobe.ledger.screen import Screened
from ettprobe.ledger.spans import NONE, Spans

PARTS = (1, 4, 16)  # into which a live block is divided
KEPT_DETAILS = 3
KEPT_BLOCKS = 4  # the latest keep the figures of each step; older ones, only their sums
SKEW_SAMPLES = 32
UNSENT_SECONDS = 30.0  # a lost host's last records may never have reached the folder


@dataclass(frozen=True)
class Progress:
    """One rank's own figures."""

    steps: int = 0
    last_step: float | None = None  # Unix time
    data_wait: float = 0.0
    skew: float = 0.0  # how far its host's clock is ahead of the lead's
    damaged: bool = False


_FIRST = attrgetter("first")
Marks = dict[int, tuple[Cursor, Progress]]


class Fold:
    def __init__(self, journals: Mapping[int, Screened], lead_rank: int) -> None:
        self.journals = dict(sorted(journals.items()))
        self.lead_rank, self.lead = lead_rank, journals[lead_rank]
        self.blocks: list[Block] = []
        self.head: Spans = NONE
        self.last: Chunk  # the lead's, with its tail
        self.progress: dict[int, Progress] = {}
        self.memo = Memo()  # for what others derive from it: it outlives a reading
        self.version = 0  # rises as its rows change
        self._sealed = 0
        self._used: set[int] = set()  # the blocks needed in full in this reading
        self._needed: set[int] = set()  # and in the one before
        self._in_full: set[int] = set()
        # Where the ranks stood before each block, and after the last.
        self._marks = [{rank: (Cursor(), Progress()) for rank in self.journals}]
        self._details: dict[int, Detail] = {}  # by block, for the few that windows last cut
        self._sizes: list[int] = []  # the most steps that each block could take
        self._state: object = None

    @property
    def steps(self) -> int:
        return self.blocks[-1].first + self.blocks[-1].steps if self.blocks else 0

    @property
    def per_step(self) -> dict[str, float]:
        given = self.lead.last(Options)
        return given.per_step if given else {}

    @property
    def damaged(self) -> list[Screened]:
        """The journals with rows that make no sense."""
        ranks = {rank for rank, progress in self.progress.items() if progress.damaged}
        ranks |= {self.lead_rank} if self.last.damaged else set()
        return [self.journals[rank] for rank in sorted(ranks)]

    @property
    def is_cut_short(self) -> bool:
        """The lead's rows may lack steps that another rank's hold."""
        steps = (one.last_step - one.skew for one in self.progress.values() if one.last_step)
        outlived = max(steps, default=0.0) > self.lead.wall(self.lead.last_row) + UNSENT_SECONDS
        return outlived or self.lead.unwritten_seconds > 0 or self.lead in self.damaged

    def total(self, name: str | None, low: float, high: float) -> float:
        """The sum of a count, or with no name of the steps' own time, over steps [low, high)."""
        if high <= low:
            return 0.0
        if name is not None and name in self.per_step:
            return self.per_step[name] * (high - low)
        first, last = int(low), int(high)
        total = self._sum(name, first, last)
        for step, part in ((last, high - last), (first, first - low)):
            total += part * self._sum(name, step, step + 1) if part else 0.0
        return total

    def count_names(self) -> set[str]:
        """A count holds on once it is said, so the last block has them all."""
        return {*(self.blocks[-1].counts if self.blocks else ()), *self.per_step}

    def cut(self, time: float) -> tuple[float, Seconds]:
        """The steps before a time on the lead's clock, and the seconds beside their work."""
        index = bisect.bisect_right(self.blocks, time, key=lambda block: block.end)
        steps, seconds = float(self.steps), Seconds()
        if time <= self.blocks[0].start:
            return 0.0, seconds
        if index < len(self.blocks):
            steps, seconds = self.detail(index).cut(time)
            steps += self.blocks[index].first
        if index:
            seconds.add(self.blocks[index - 1].seconds_so_far)
        return steps, seconds

    def in_full(self, index: int) -> Block:
        """A block with the figures of each step."""
        if index not in self._in_full:
            self._fold_again(index)
        self._used.add(index)
        return self.blocks[index]

    def detail(self, index: int) -> Detail:
        if index not in self._details:
            self._fold_again(index)
        self._keep_detail(index, self._details.pop(index))
        return self._details[index]

    def update(self, *, live: bool) -> None:
        sizes = [(j.row_count, len(j.names) + len(j.all(Save))) for j in self.journals.values()]
        if (sizes, live) != self._state:
            self._state, self.version = None, self.version + 1  # a read may fail halfway
            self._fold_unsealed(live)
            self._state = sizes, live

    def forget(self) -> None:
        """The figures of single old steps that the last reading did not need."""
        self._needed, self._used = self._used, set()
        if len(self._in_full) > KEPT_BLOCKS:
            self._forget_steps()

    def _fold_unsealed(self, live: bool) -> None:
        self._keep_blocks(self._sealed)
        final = self._final(live)
        for index in range(max(len(self.blocks) - PARTS[-1], 0), len(self.blocks)):
            if self._sizes[index] != _size(self.blocks[index].first, final):
                self._keep_blocks(index)
                break
        while True:
            size = _size(self.steps, final)
            self.last = read_chunk(self.lead, self._cursor(len(self.blocks)), size)
            if len(self.last.ends):
                self._add_block(size)
            if len(self.last.ends) < size:
                break
            final = self._final(live)
        self.progress = {rank: progress for rank, (_, progress) in self._marks[-1].items()}

    def _final(self, live: bool) -> float:
        """Up to which step the lead's rows are final, as far as the next block goes."""
        return self.steps + final_steps(self.lead, self._cursor(-1)) if live else math.inf

    def _cursor(self, index: int) -> Cursor:
        return self._marks[index][self.lead_rank][0]

    def _keep_blocks(self, count: int) -> None:
        del self.blocks[count:], self._sizes[count:], self._marks[count + 1 :]
        self._sealed = count
        self._details = {index: one for index, one in self._details.items() if index < count}
        self._in_full = {index for index in self._in_full if index < count}

    def _sum(self, name: str | None, low: int, high: int) -> float:
        if (high := min(high, self.steps)) <= low:
            return 0.0
        first, last = (bisect.bisect(self.blocks, at, key=_FIRST) - 1 for at in (low, high - 1))
        total = sum(self._part(name, index, low, high) for index in {first, last})
        if last - first > 1:
            before, through = self.blocks[first].sums_so_far, self.blocks[last - 1].sums_so_far
            total += through.get(name, 0.0) - before.get(name, 0.0)
        return total

    def _part(self, name: str | None, index: int, low: int, high: int) -> float:
        block = self.blocks[index]
        low, high = max(low - block.first, 0), min(high - block.first, block.steps)
        if high - low == block.steps:
            return block.sums.get(name, 0.0)
        return self.in_full(index).total(name, low, high)

    def _add_block(self, size: int) -> None:
        fold, marks, final = self._fold(index := len(self.blocks), self.last, size)
        self.blocks.append(fold.block)
        self._sizes.append(size)
        self._marks.append(marks)
        self._in_full.add(index)
        self._sealed += final and index == self._sealed
        if not final:  # the last hour often begins in one of the last blocks
            self._keep_detail(index, fold.detail)
        if index == 0:
            self.head = self.last.head
        self._forget_steps()

    def _forget_steps(self) -> None:
        old = len(self.blocks) - KEPT_BLOCKS
        for index in [index for index in self._in_full - self._needed if index < old]:
            self.blocks[index] = self.blocks[index].summary()
            self._in_full.remove(index)

    def _fold_again(self, index: int) -> None:
        size = self._sizes[index]
        fold = self._fold(index, read_chunk(self.lead, self._cursor(index), size), size)[0]
        self._keep_detail(index, fold.detail)
        if index not in self._in_full:
            self.blocks[index].work, self.blocks[index].counts = fold.block.work, fold.block.counts
            self._in_full.add(index)

    def _keep_detail(self, index: int, detail: Detail) -> None:
        self._details = dict(list(self._details.items())[-KEPT_DETAILS:]) | {index: detail}

    def _fold(self, index: int, lead: Chunk, size: int) -> tuple[BlockFold, Marks, bool]:
        """A block, where it leaves the ranks, and whether it is final."""
        previous = self.blocks[index - 1] if index else None
        fold = BlockFold(lead, previous, self.lead_rank)
        marks, final = {}, True
        for rank, (cursor, progress) in self._marks[index].items():
            chunk = lead
            if rank != self.lead_rank:
                fold.add_rank(rank, chunk := read_chunk(self.journals[rank], cursor, size))
            if len(chunk.ends):
                progress = _advance(progress, chunk, lead)
            if chunk.damaged:
                progress = replace(progress, damaged=True)
            marks[rank] = chunk.after(fold.add_counts(chunk)), progress
            final &= chunk.complete
        fold.finish(self._unseen_writes())
        return fold, marks, final

    def _unseen_writes(self) -> list[int]:
        """The steps in which a checkpoint went from memory to storage."""
        saves = [journal.all(Save) for journal in self.journals.values()]
        steps = (save.steps for some in saves for save in some if save.in_memory)
        return self.memo.get("writes", sum(map(len, saves)), lambda: sorted(set(steps)))


def _size(first: int, final: float) -> int:
    """Of the block that begins at this step. The last has room for all that follow."""
    sizes = (BLOCK_STEPS // parts for parts in PARTS)
    return next((size for size in sizes if not first % size and first + size <= final), BLOCK_STEPS)


def _advance(before: Progress, chunk: Chunk, lead: Chunk) -> Progress:
    journal, skew = chunk.journal, 0.0
    if journal.process.host != lead.journal.process.host:
        common = min(len(chunk.ends), len(lead.ends))
        some = slice(0, common, max(common // SKEW_SAMPLES, 1))
        apart = statistics.median((chunk.ends[some] - lead.ends[some]).tolist())
        skew = apart + journal.process.epoch - lead.journal.process.epoch
    return Progress(
        steps=before.steps + len(chunk.ends),
        last_step=journal.wall(float(chunk.ends[-1])),
        data_wait=before.data_wait + chunk.seconds_in(FIXED_SPANS["data_wait"]),
        skew=skew,
        damaged=before.damaged,
    )
