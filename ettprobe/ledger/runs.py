"""Sorts a folder's attempts into runs: an attempt continues the run whose state it loaded."""

from functools import partial

from ettprobe.journal.events import Restored, Resumed
from ettprobe.ledger.allocations import account_for_waits
from ettprobe.ledger.attempts import TICK_SECONDS, Attempt
from ettprobe.ledger.lineage import Origin, Run, State, Stretch
from ettprobe.ledger.origins import origin_of
from ettprobe.ledger.saves import saves_of
from ettprobe.ledger.teams import BEAT_SECONDS, SKEW_SECONDS

SAME_COMMAND_SECONDS = 3600.0


def trace(attempts: list[Attempt]) -> list[Run]:
    runs: list[Run] = []
    for attempt in attempts:
        ended = [run for run in runs if not _is_concurrent(run.attempts[-1], attempt)]
        ended.sort(key=partial(_likelihood, attempt))
        origin = origin_of(attempt, 0, ended)
        run = origin.run or _restarted(attempt, ended)
        if run is None:
            runs.append(run := Run())
        elif origin.run is not None:
            _absorb_false_starts(run, attempt, runs)
        _extend(run, attempt, origin)
    for run in runs:
        for attempt in run.attempts[:-1]:
            if attempt.outcome == "finished":
                attempt.outcome = "stopped"
    account_for_waits(runs, attempts)
    return runs


def _likelihood(attempt: Attempt, run: Run) -> tuple[bool, bool, float]:
    """That the attempt resumed this run, where only a step's number says what it loaded."""
    last = run.attempts[-1]
    return run.tip is not None, attempt.is_same_job(last), _end(last)


def _start(attempt: Attempt) -> float:
    """This and `_end` keep their order though a host's clock is set back."""
    return attempt.start + attempt.lead.set_back


def _end(attempt: Attempt) -> float:
    return attempt.end + attempt.lead.set_back


def _is_concurrent(earlier: Attempt, later: Attempt) -> bool:
    if earlier.outcome == "running":
        return True
    busy_until = (earlier.last_step or earlier.start) + earlier.lead.set_back
    same_clock = earlier.lead.machine == later.lead.machine
    return _start(later) < busy_until - (TICK_SECONDS if same_clock else SKEW_SECONDS)


def _follows(earlier: Attempt, later: Attempt) -> bool:
    """Stricter, for an attempt that no loaded state ties to the other."""
    slack = BEAT_SECONDS if earlier.lead.machine == later.lead.machine else SKEW_SECONDS
    return _start(later) >= _end(earlier) - slack


def _restarted(attempt: Attempt, ended: list[Run]) -> Run | None:
    """From scratch, an attempt continues only a run that failed, and only if it is the same job."""
    for run in sorted(ended, key=lambda run: -_end(run.attempts[-1])):
        last = run.attempts[-1]
        soon = _follows(last, attempt) and _start(attempt) - _end(last) <= SAME_COMMAND_SECONDS
        same = attempt.is_same_job(last) or (soon and attempt.is_same_command(last))
        if same:
            return run if last.outcome == "failed" else None
    return None


def _absorb_false_starts(run: Run, attempt: Attempt, runs: list[Run]) -> None:
    """Tries that died before they could load the state were this run's all along."""
    for other in runs[:]:
        first, last = other.attempts[0], other.attempts[-1]
        between = _follows(run.attempts[-1], first) and _follows(last, attempt)
        between = between and run.attempts[-1].lead.order < first.lead.order
        same = attempt.is_same_job(last) or attempt.is_same_command(last)
        if other is not run and other.tip is None and between and same and last.outcome == "failed":
            run.attempts += other.attempts
            run.origins.update(other.origins)
            runs.remove(other)


def reloads(attempt: Attempt) -> set[int]:
    """The steps after which it loaded a state."""
    said = {event.steps for event in attempt.events(Resumed)}
    return said | {event.steps for event in attempt.events(Restored)}


def _extend(run: Run, attempt: Attempt, origin: Origin) -> None:
    run.attempts.append(attempt)
    run.origins[attempt] = origin
    if attempt.steps and origin.state is not None:
        run.note_loaded(origin.state)
    # A load counts only once a step follows it.
    cuts = sorted(steps for steps in reloads(attempt) if 0 < steps < attempt.steps)
    stretch = Stretch(attempt, 0, 0, origin)
    for at, saves in zip([*cuts, None], saves_of(attempt, cuts), strict=True):
        stretch.high = attempt.steps if at is None else at
        if stretch.high > stretch.low:
            run.tip = State(stretch, stretch.high)
            run.stretches.append(stretch)
        run.saves.append((stretch, saves))
        if at is not None and (back := origin_of(attempt, at, [run])).source != "scratch":
            stretch = Stretch(attempt, at, at, back)
