"""Failures that keep coming, and those that were slow to show."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

from ettprobe.diagnosis.advice.case import UNNOTICED, Advice, Case, Pots
from ettprobe.diagnosis.failure_rates import chance_of_at_least
from ettprobe.diagnosis.hangs import hang_timeout
from ettprobe.diagnosis.hosts import is_hosts_fault
from ettprobe.ledger.attempts import Attempt
from ettprobe.ledger.report.failures import Failure
from ettprobe.words import counted, duration, first_line

LOOP, RECURRING, ON_ONE_HOST = 3, 2, 3
# These name no fault that a change would remove. Other findings make them cheaper.
UNEXPLAINED = (
    *("killed", "terminated", "hangup", "preemption", "time_limit", "unknown"),
    *("hang", "collective_timeout", "peer_lost"),
)
LEAST_TIMEOUT, LONG_TIMEOUT, TIMEOUT_STEPS = 5.0, 330.0, 10
_STARTING = ("launch", "init", "compile", "checkpoint_load")


def crash_loop(case: Case) -> Iterator[Advice]:
    """Attempts in a row that failed and kept nothing."""
    failures = {failure.attempt: failure for failure in case.report.failures}
    accounts = case.timeline.accounts

    def in_vain(index: int) -> bool:
        account, failure = accounts[index], failures.get(index)
        # Where steps were taken and nothing is known to be wrong, saving sooner breaks the loop.
        unsaved = failure is not None and failure.cause in UNEXPLAINED and account.attempt.steps > 2
        return failure is not None and not account.kept_steps and not unsaved

    rows = (list(row) for vain, row in groupby(range(len(accounts)), in_vain) if vain)
    looped = [failures[index] for row in rows if len(row) >= LOOP for index in row]
    if not looped:
        return
    cause, count = Counter(failure.cause for failure in looped).most_common(1)[0]
    latest = next(failure for failure in reversed(looped) if failure.cause == cause)
    takes = {pot: s for failure in looped for pot, s in case.held[failure.attempt].items()}
    yield Advice(
        "crash_loop",
        f"Break the crash loop: {cause}",
        f"{len(looped)} attempts in a row failed and kept no step, {count} of them with {cause}"
        f"{_message(latest)}.",
        _fix(latest) + "\nUntil then, lower `--max-restarts`: a restart only fails again.",
        takes,
        {"attempts": len(looped), "cause": cause},
    )


def recurring(case: Case) -> Iterator[Advice]:
    by_cause: dict[str, list[Failure]] = defaultdict(list)
    by_host: dict[str, list[Failure]] = defaultdict(list)
    for failure in case.report.failures:
        by_cause[failure.cause].append(failure)
        if failure.host and is_hosts_fault(failure):
            by_host[failure.host].append(failure)
    for cause, failures in by_cause.items():
        if len(failures) >= RECURRING and cause not in UNEXPLAINED:
            why = f"{cause} ended {len(failures)} attempts{_message(failures[-1])}."
            yield _recurring(case, failures, f"Fix the recurring {cause}", why, _fix(failures[-1]))
    suspects = sum(map(len, by_host.values()))
    for host, failures in by_host.items():
        if len(failures) >= ON_ONE_HOST and _stands_out(case, failures, suspects):
            why = f"{len(failures)} of {len(case.report.failures)} failures began on {host}."
            change = f"Leave {host} out of the job. `ettprobe hosts` checks it against other runs."
            yield _recurring(case, failures, f"Avoid the host {host}", why, change)


def _stands_out(case: Case, failures: list[Failure], suspects: int) -> bool:
    hosts = len({life.host for life in case.attempts[failures[-1].attempt].lives})
    return hosts > 1 and chance_of_at_least(len(failures), suspects, 1 / hosts) * hosts <= 0.05


def _recurring(case: Case, failures: list[Failure], title: str, why: str, change: str) -> Advice:
    takes: Pots = {}
    for failure in failures:
        takes |= _bill(case, failure.attempt)
    evidence: dict[str, float | str] = {"failures": len(failures), "cause": failures[-1].cause}
    evidence["cost_seconds"] = sum(failure.cost_seconds for failure in failures)
    return Advice("recurring_failure", title, why, change, takes, evidence)


def _bill(case: Case, index: int) -> Pots:
    """The pots that a failure filled: its own attempt's losses, and the next one's start."""
    pots = case.pots("lost", attempt=index) | case.pots("stall", UNNOTICED, attempt=index)
    pots |= case.pots("downtime", attempt=index)
    for category in _STARTING if index + 1 < len(case.attempts) else ():
        pots |= case.pots(category, attempt=index + 1)
    return pots


def _message(failure: Failure) -> str:
    line = first_line(failure.message, 120)
    return f" ({line})" if line else ""


def _fix(failure: Failure) -> str:
    return failure.next or "Fix the cause before the next start."


def slow_hang_detection(case: Case) -> Iterator[Advice]:
    pots = case.pots("stall", UNNOTICED)
    pots = {pot: s for pot, s in pots.items() if _ended_late(case.attempts[pot.attempt], s)}
    if not pots:
        return
    blocks = [block for attempt in case.attempts if attempt.fold for block in attempt.fold.blocks]
    survived = max((step.excess for block in blocks for step in block.overdue), default=0.0)
    longest = max(pots.values())
    # Longer than any pause that the job came out of, and no hair trigger on a job that can wait.
    least = max(LEAST_TIMEOUT, TIMEOUT_STEPS * case.step_seconds, 2 * survived, longest / 10)
    timeout = 5 * math.ceil(least / 5)
    takes = {pot: seconds - timeout for pot, seconds in pots.items() if seconds > 1.5 * timeout}
    if not takes:
        return
    waited = sum(pots[pot] for pot in takes)
    yield Advice(
        "slow_hang_detection",
        "End a stuck attempt sooner",
        f"{counted(len(takes), 'attempt')} stood still for {duration(waited)} before failing."
        f" A step takes {duration(case.step_seconds)}.",
        f"Launch with `ettprobe run --hang-timeout {timeout}s`.",
        takes,
        {"hangs": len(takes), "stuck_seconds": waited, "hang_timeout_seconds": timeout},
    )


def _ended_late(attempt: Attempt, stuck: float) -> bool:
    """A timeout that the user chose is not asked to shrink again, unless it is very long."""
    return attempt.outcome == "failed" and (hang_timeout(attempt) is None or stuck > LONG_TIMEOUT)
