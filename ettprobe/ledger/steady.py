"""Carries a run from one reading to the next while its last attempt does nothing but train.

So a `Run` outlives a reading only while its other attempts stay as they are.
"""

from collections.abc import Collection

from ettprobe.journal.events import End, Error, Load, Rank, Restored, Resumed, Seen
from ettprobe.journal.reader import Journal
from ettprobe.ledger.allocations import account_for_wait
from ettprobe.ledger.attempts import Attempt, judge
from ettprobe.ledger.lineage import Run, State
from ettprobe.ledger.runs import reloads
from ettprobe.ledger.saves import saves_of

# A rank's events that tie processes into attempts, and attempts into runs.
_TIES = (Rank, Seen, Error, End, Load, Restored, Resumed)


def is_steady(attempts: list[Attempt]) -> bool:
    """One is training and has never rolled back, and time alone changes nothing in the others."""
    if not attempts or not _is_training(attempts[-1]) or any(reloads(attempts[-1])):
        return False
    return all(map(_is_over, attempts[:-1]))


def _is_training(attempt: Attempt) -> bool:
    is_heard = not any(life.silent for life in attempt.everyone)
    return attempt.outcome == "running" and attempt.steps > 0 and is_heard


def _is_over(attempt: Attempt) -> bool:
    gone = all(life.ended is not None or life.silent for life in attempt.lives)
    return gone and attempt.outcome != "running" and not attempt.may_restart()


class Steady:
    def __init__(
        self, journals: Collection[Journal], attempts: list[Attempt], runs: list[Run], now: float
    ) -> None:
        self.runs, self.attempt, self._now = runs, attempts[-1], now
        self._run = next(run for run in runs if run.attempts[-1] is self.attempt)
        past = {life for attempt in attempts[:-1] for life in attempt.everyone}
        past -= set(self.attempt.starters)
        own = set(self.attempt.journals.values())
        self._others = [journal for journal in journals if journal not in own]
        self._still = list({journal for life in past for journal in life.witnesses})
        self._state = self._read_state()

    def holds(self, now: float) -> bool:
        return now >= self._now and self._read_state() == self._state

    def advance(self, now: float) -> bool:
        """Once the attempt and its fold are up to date. False spoils the runs: training stopped."""
        attempt, run = self.attempt, self._run
        judge([attempt], now)
        account_for_wait(run.attempts[-2] if len(run.attempts) > 1 else None, attempt)
        stretch = run.stretches[-1]
        stretch.high = attempt.steps
        run.tip = State(stretch, stretch.high)
        run.saves[-1] = stretch, saves_of(attempt, [])[0]
        return _is_training(attempt)

    def _read_state(self) -> object:
        return (
            [len(one.all(kind)) for one in self.attempt.journals.values() for kind in _TIES],
            [journal.event_bytes for journal in self._others],
            [journal.row_count for journal in self._still],
        )
