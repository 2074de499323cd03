"""The time that a job held its hosts before each attempt, and the time that it had none."""

from ettprobe.ledger.attempts import Attempt
from ettprobe.ledger.lineage import Run


def account_for_waits(runs: list[Run], attempts: list[Attempt]) -> None:
    openers = {name: attempt for attempt in reversed(attempts) for name in _allocations(attempt)}
    for run in runs:
        for before, attempt in zip([None, *run.attempts], run.attempts, strict=False):
            attempt.opens_allocation = all(openers[one] is attempt for one in _allocations(attempt))
            account_for_wait(before, attempt)


def account_for_wait(before: Attempt | None, attempt: Attempt) -> None:
    """Moves its start back to when the job first had its hosts, and sets `queued`."""
    allocated, opens = _allocation_start(attempt)
    starts = [attempt.start, *_launches(attempt)]
    starts += [allocated] if allocated is not None and opens and attempt.opens_allocation else []
    attempt.start = min(attempt.start, max(min(starts), before.end if before else 0.0))
    if before is not None and _was_queued(before, attempt):
        granted = min(attempt.start, allocated or attempt.start)
        attempt.queued = max(granted - _released(before), 0.0)


def _allocations(attempt: Attempt) -> set[str]:
    return {name for life in attempt.everyone if (name := life.owner.process.allocation)}


def _was_queued(before: Attempt, attempt: Attempt) -> bool:
    return bool(_allocations(attempt)) and not _allocations(attempt) & _allocations(before)


def _allocation_start(attempt: Attempt) -> tuple[float | None, bool]:
    """And whether this is its first program: so it is, if it was on each host that can tell."""
    starts = []
    first_on: dict[str, bool] = {}
    for life in attempt.everyone:
        process = life.owner.process
        if process.allocated_at is not None:
            starts.append(attempt.on_lead_clock(life, process.allocated_at))
            first_on[life.host] = first_on.get(life.host, False) or not process.follows
    return min(starts, default=None), all(first_on.values())


def _launches(attempt: Attempt) -> list[float]:
    """One host's launcher may wait long for another's. Steps show how far their clocks differ."""
    if not attempt.opens_launch:
        return []
    starters = attempt.starters if attempt.steps else filter(None, [attempt.starter])
    return [attempt.on_lead_clock(starter, starter.start) for starter in starters]


def _released(attempt: Attempt) -> float:
    """The last sign of its allocation. Survivors and launchers hold it beyond a failure."""
    inside = (life for life in attempt.everyone if life.owner.process.allocation)
    signs = [attempt.on_lead_clock(life, life.ended or life.sign) for life in inside]
    return max([attempt.end, *signs])
