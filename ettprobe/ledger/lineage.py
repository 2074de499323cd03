"""The tree of a run's trained states, and which steps in it were kept."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ettprobe.ledger.attempts import Attempt
from ettprobe.ledger.memo import Memo
from ettprobe.ledger.saves import Checkpoint, Saves


@dataclass(eq=False)
class Stretch:
    """An attempt's steps [low, high), taken one after the other from `origin`."""

    attempt: Attempt
    low: int
    high: int
    origin: Origin


class State(NamedTuple):
    stretch: Stretch
    upto: int  # in the attempt's own count of steps

    @property
    def steps(self) -> int:
        return self.stretch.origin.steps + self.upto - self.stretch.low

    @property
    def range(self) -> tuple[int, int]:
        """The steps of its stretch that it holds."""
        return self.stretch.low, min(self.upto, self.stretch.high)


class Origin(NamedTuple):
    source: str  # declared, identity, optimizer, assumed or scratch
    steps: int = 0
    state: State | None = None
    run: Run | None = None


@dataclass(eq=False)
class Run:
    attempts: list[Attempt] = field(default_factory=list)
    origins: dict[Attempt, Origin] = field(default_factory=dict)
    saves: list[tuple[Stretch, Saves]] = field(default_factory=list)  # oldest first
    loaded: set[State] = field(default_factory=set)  # so written, though a kill left no record
    stretches: list[Stretch] = field(default_factory=list)  # those with steps, oldest first
    tip: State | None = None  # the latest trained state
    memo: Memo = field(default_factory=Memo)  # for what rests only on its settled attempts

    @property
    def settled(self) -> int:
        """How many of its attempts nothing changes any more: see `steady.py`.

        The last trains on, and the one before is charged for that one's start.
        """
        return max(len(self.attempts) - 2, 0)

    @property
    def checkpoints(self) -> dict[State, Checkpoint]:
        """Oldest first."""
        return dict(reversed(list(self.latest_checkpoints())))

    @property
    def written(self) -> int:
        """How many checkpoints are known to be on disk."""
        return sum(saves.written for _, saves in self.saves) + len(self.loaded)

    def latest_checkpoints(self, of: Stretch | None = None) -> Iterator[tuple[State, Checkpoint]]:
        for stretch, saves in reversed(self.saves):
            for upto in reversed(saves.by_steps) if of in (None, stretch) else ():
                yield self._checkpoint(State(stretch, upto), saves)

    def checkpoints_at(self, steps: int) -> Iterator[tuple[State, Checkpoint]]:
        """Those that hold so many steps, the latest first."""
        for stretch, saves in reversed(self.saves):
            if (upto := stretch.low + steps - stretch.origin.steps) in saves.by_steps:
                yield self._checkpoint(State(stretch, upto), saves)

    def saved_as(self, identity: str) -> list[State]:
        """Oldest first."""
        return [
            State(stretch, upto)
            for stretch, saves in self.saves
            for upto in saves.by_identity.get(identity, ())
        ]

    def note_loaded(self, loaded: State) -> None:
        if any(
            state == loaded and not one.written for state, one in self.checkpoints_at(loaded.steps)
        ):
            self.loaded.add(loaded)

    def kept(self) -> dict[Attempt, list[tuple[int, int]]]:
        """The ranges of each attempt's steps that are ancestors of what survives."""
        state = self.tip
        if state is not None and state.stretch.attempt.outcome == "failed":
            state = self.last_saved()
        if state is None:
            return {}
        parent, attempt = state.stretch.origin.state, state.stretch.attempt
        before = self.memo.get("kept", parent, lambda: _ranges(parent))
        return before | {attempt: [state.range, *before.get(attempt, ())]}

    def last_saved(self) -> State | None:
        """The tip's nearest ancestor that is known to be on disk."""
        state = self.tip
        while state is not None:
            for saved, checkpoint in self.latest_checkpoints(state.stretch):
                within = saved.upto <= state.upto or state is self.tip
                if within and checkpoint.written:
                    return saved
            if state.stretch.low == 0:
                return state.stretch.origin.state  # it was loaded, so it was saved
            state = state.stretch.origin.state
        return None

    def _checkpoint(self, state: State, saves: Saves) -> tuple[State, Checkpoint]:
        checkpoint = saves.by_steps[state.upto]
        return state, replace(checkpoint, written=True) if state in self.loaded else checkpoint


def _ranges(state: State | None) -> dict[Attempt, list[tuple[int, int]]]:
    ranges: dict[Attempt, list[tuple[int, int]]] = {}
    while state is not None:
        ranges.setdefault(state.stretch.attempt, []).append(state.range)
        state = state.stretch.origin.state
    return ranges
