"""The ledger's entry point. Pure: the time is an argument, and only new rows are read."""

from ettprobe.journal.reader import Journal
from ettprobe.ledger import attempts
from ettprobe.ledger.fold import Fold
from ettprobe.ledger.lineage import Run
from ettprobe.ledger.runs import trace
from ettprobe.ledger.screen import Screened, is_sound
from ettprobe.ledger.steady import Steady, is_steady

LEADS_TRIED = 3

_Folds = dict[tuple[int, tuple[tuple[int, Journal], ...]], Fold]  # by lead and members


class Ledger:
    def __init__(self) -> None:
        self._journals: list[Journal] = []
        self._screened: dict[Journal, Screened] = {}
        self._folds: _Folds = {}
        self._steady: Steady | None = None

    def runs(self, journals: list[Journal], now: float) -> list[Run]:
        """The runs in a folder, oldest first. They hold until the next call."""
        steady, self._steady = self._steady, None  # an error halfway must not leave it behind
        if journals != self._journals:
            sound = (journal for journal in journals if is_sound(journal.process))
            self._screened = {raw: self._screened.get(raw) or Screened(raw) for raw in sound}
            self._journals, steady = journals[:], None
        for journal in self._screened.values():
            journal.refresh()
        for fold in self._folds.values():
            fold.forget()
        if steady is None or not self._advance(steady, now):
            return self._regroup(now)
        self._steady = steady
        return steady.runs

    def _advance(self, steady: Steady, now: float) -> bool:
        if not steady.holds(now):
            return False
        attempt = steady.attempt
        attempt.listen()
        fold = self._fold(attempt, self._folds, live=attempt.is_live(now))
        return fold is attempt.fold and steady.advance(now)

    def _regroup(self, now: float) -> list[Run]:
        found = attempts.group(list(self._screened.values()))
        folds: _Folds = {}
        for attempt in found:
            live = attempt is found[-1] and attempt.is_live(now)
            attempt.fold = self._fold(attempt, folds, live=live)
        self._folds = folds
        attempts.judge(found, now)
        runs = trace(found)
        if is_steady(found):
            self._steady = Steady(self._screened.values(), found, runs, now)
        return runs

    def _fold(self, attempt: attempts.Attempt, folds: _Folds, *, live: bool) -> Fold | None:
        """The lowest rank leads, unless its rows break off or are damaged and another's go on."""
        members = {r: j for r, j in attempt.journals.items() if isinstance(j, Screened)}
        best = None
        for lead in sorted(members)[:LEADS_TRIED]:
            key = lead, tuple(members.items())
            fold = folds[key] = self._folds.get(key) or Fold(members, lead)
            fold.update(live=live)
            if best is None or _merit(fold) > _merit(best):
                best = fold
            if not fold.is_cut_short:
                break
        return best


def _merit(fold: Fold) -> tuple[int, bool]:
    return fold.steps, fold.lead not in fold.damaged


def latest(runs: list[Run]) -> Run:
    """The latest run that trained, or failing that the latest."""
    return max(runs, key=lambda run: (run.tip is not None, run.attempts[-1].start))
