"""Lays a run's attempts end to end, with the downtime between them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TypeVar

from ettprobe.ledger.attempts import Attempt
from ettprobe.ledger.attribution import Account, account_for
from ettprobe.ledger.categories import Interval, Label, Seconds, label_of
from ettprobe.ledger.lineage import Run
from ettprobe.ledger.windows import Bounds

T = TypeVar("T")

WHOLE = Bounds()
_DOWNTIME, _QUEUE = Label("downtime"), label_of("queue")


@dataclass
class Timeline:
    """Its sums cover `window`. Positions, recoveries and costs are those of the whole run."""

    run: Run
    asked: Bounds = WHOLE
    accounts: list[Account] = field(default_factory=list)
    running: bool = False
    start: float = math.inf  # of the run
    end: float = -math.inf
    seconds: Seconds = field(default_factory=Seconds)
    held_idle: list[float] = field(default_factory=list)  # downtime after each attempt, less queue
    overlaps: dict[int, float] = field(default_factory=dict)  # of an attempt with the one before
    gaps: list[Interval] = field(default_factory=list)
    offsets: list[float] = field(default_factory=lambda: [0.0])  # of each start, and of the end

    @property
    def window(self) -> Bounds:
        """Never beyond the run's start and end."""
        return Bounds(*map(Bounds(self.start, self.end).clamp, self.asked))

    def add(self, account: Account, resumes: float, queued: float) -> None:
        """The next attempt, and the downtime until the run `resumes`."""
        attempt = account.attempt
        self.accounts.append(account)
        if resumes < attempt.end:
            self.overlaps[len(self.accounts)] = attempt.end - resumes
        resumes = max(resumes, attempt.end)
        released = max(resumes - queued, attempt.end)
        self.start, self.end = min(self.start, attempt.start), max(self.end, resumes)
        self.offsets.append(self.offsets[-1] + resumes - attempt.start)
        self.gaps.append(Interval(attempt.end, resumes, "downtime"))
        self.held_idle.append(self.asked.overlap(attempt.end, released))
        self.seconds.add(account.seconds)
        self.seconds[_DOWNTIME] += self.held_idle[-1]
        self.seconds[_QUEUE] += self.asked.overlap(released, resumes)

    def copy(self) -> "Timeline":
        seconds = Seconds()
        seconds.update(self.seconds)
        return replace(
            self,
            accounts=self.accounts[:],
            seconds=seconds,
            held_idle=self.held_idle[:],
            overlaps=self.overlaps.copy(),
            gaps=self.gaps[:],
            offsets=self.offsets[:],
        )

    def each(self, name: str, of: Callable[[int], T], state: object = None) -> list[T]:
        """`of` each attempt's index. Settled attempts' results are kept, so never change them.

        `state` is whatever else they rest on.
        """
        if self.asked != WHOLE:
            return [of(index) for index in range(len(self.accounts))]
        settled = self.run.settled
        past = self.run.memo.get(name, state, lambda: [of(index) for index in range(settled)])
        return past + [of(index) for index in range(settled, len(self.accounts))]

    def of_accounts(self, of: Callable[..., T], *more: object) -> list[T]:
        """The same, for a function of an account and these arguments."""
        name = f"{of.__module__}.{of.__name__}{more}"
        return self.each(name, lambda index: of(self.accounts[index], *more))

    def position(self, index: int, time: float) -> float:
        """Seconds into the run of a time in one of its attempts."""
        return self.offsets[index] + time - self.accounts[index].attempt.start

    def training_starts(self) -> dict[int, float]:
        starts = enumerate(self.each("training starts", self._training_start))
        return {index: start for index, start in starts if start is not None}

    def recoveries(self) -> list[float]:
        """Those that ended in the window."""
        starts, stops = self.training_starts(), self.each("stops", self._stopped)
        holds = self.window.holds
        return [
            starts[after] - stops[before]
            for before, after in pairwise(starts)
            if holds(self.accounts[after].training_start or 0.0)
        ]

    def failure_cost(self, index: int) -> float:
        """Its lost steps, and the time until training went on or the next attempt failed too."""
        until = self.offsets[-1]
        if index + 1 < len(self.accounts):
            following = self.accounts[index + 1]
            until = self.position(index + 1, following.training_start or following.attempt.end)
        return self.accounts[index].lost_step_seconds + max(until - self._stopped(index), 0.0)

    def unsaved(self) -> float:
        account, saved = self.accounts[-1], self.run.last_saved()
        attempt = account.attempt
        if attempt.outcome != "running" or attempt.fold is None:
            return 0.0
        since = saved.upto if saved is not None and saved.stretch.attempt is attempt else 0
        return sum(attempt.fold.total(None, max(low, since), high) for low, high in account.kept)

    def intervals(self) -> list[Interval]:
        """A coarse picture in Unix time. What no interval covers is steps and short phases."""
        found = [interval for account in self.accounts for interval in account.intervals]
        clamp = self.window.clamp
        return [Interval(clamp(start), clamp(end), name) for start, end, name in found + self.gaps]

    def _training_start(self, index: int) -> float | None:
        start = self.accounts[index].training_start
        return None if start is None else self.position(index, start)

    def _stopped(self, index: int) -> float:
        attempt = self.accounts[index].attempt
        return self.position(index, attempt.last_step or attempt.end)


def lay_out(run: Run, now: float, window: Bounds = WHOLE) -> Timeline:
    kept, count = run.kept(), len(run.attempts)
    if window != WHOLE:
        return _lay(Timeline(run, window), kept, range(count), now)
    past = run.memo.get(
        "timeline", None, lambda: _lay(Timeline(run), kept, range(run.settled), now)
    )
    return _lay(past.copy(), kept, range(run.settled, count), now)


def lay_out_end(run: Run, now: float, window: Bounds) -> Timeline:
    """Good only for its sums: it leaves out the attempts that are over before the window."""
    attempts = run.attempts
    first = next((index for index, one in enumerate(attempts) if one.end >= window.since), 0)
    trained = (index for index in range(first - 1, 0, -1) if attempts[index].steps)
    return _lay(Timeline(run, window), run.kept(), range(next(trained, 0), len(attempts)), now)


def _lay(
    timeline: Timeline, kept: dict[Attempt, list[tuple[int, int]]], indices: range, now: float
) -> Timeline:
    attempts = timeline.run.attempts
    for index in indices:
        attempt = attempts[index]
        account = account_for(attempt, kept.get(attempt, []), timeline.asked)
        if index + 1 < len(attempts):
            timeline.add(account, attempts[index + 1].start, attempts[index + 1].queued)
        else:
            restarting = attempt.outcome == "failed" and attempt.may_restart()
            timeline.add(account, max(now, attempt.end) if restarting else attempt.end, 0.0)
            timeline.running = attempt.outcome == "running" or restarting
    return timeline
