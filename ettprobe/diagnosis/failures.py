"""For each failed attempt: its root cause, who was first, the evidence and the bill."""

import signal
from pathlib import Path

from ettprobe.diagnosis import hangs
from ettprobe.diagnosis.causes import BEHIND, CAUSES, HARDWARE, STOPS, SYMPTOMS
from ettprobe.diagnosis.clues import Clue, Clues
from ettprobe.diagnosis.suspects import TOLD, Suspect, rank_to_blame, suspects_of, symptoms_of
from ettprobe.journal.reader import Journal
from ettprobe.ledger.attempts import Attempt
from ettprobe.ledger.lives import SIGNAL_SECONDS, Life
from ettprobe.ledger.report.failures import Bill, Evidence, Failure
from ettprobe.ledger.report.ranks import Hang
from ettprobe.ledger.timeline import Timeline

# A job that is stopped from outside failed of a hang if it had stood still this long.
HANG_SECONDS = 60.0
ODD_RANK_SECONDS = 10.0  # or this long, with the others waiting for one rank
MOST_EVIDENCE = 20


def failures(timeline: Timeline, monitors: list[Journal], logs: tuple[Path, ...]) -> list[Failure]:
    attempts = timeline.run.attempts
    restarts = [*attempts[1:], None]
    clues = timeline.run.memo.get("clues", monitors, lambda: Clues(monitors))
    logged = _of_logs(logs, attempts) if logs else {}

    def failure(index: int) -> Failure | None:
        if attempts[index].outcome != "failed":
            return None
        found = clues.of(attempts[index], restarts[index])
        return _failure(timeline, index, found + logged.get(index, []))

    return list(filter(None, timeline.each("failures", failure, (monitors, logged))))


def _failure(timeline: Timeline, index: int, clues: list[Clue]) -> Failure:
    attempt = timeline.accounts[index].attempt
    root, suspects = suspects_of(attempt)
    failure = Failure(
        attempt=index,
        rank=rank_to_blame(attempt, root),
        host=root.life.host,
        cause=root.cause,
        message=root.message,
        cost_seconds=timeline.failure_cost(index),
        at=attempt.end,
        frames=root.life.error.frames if root.life.error else hangs.fatal_frames(root.life),
        bill=_bill(timeline, index),
        evidence=[Evidence(root.source, root.message)],
    )
    if failure.frames and root.life.error is None:
        failure.evidence.append(Evidence("stack", f"the signal came in {failure.frames[-1]}"))
    if hang := hangs.ended_by(timeline, index):
        _weigh_hang(failure, hang, attempt, root)
    elif root.cause == "collective_timeout":
        _weigh_timeout(failure, attempt, suspects)
    _weigh_clues(failure, clues, attempt, root)
    own_end = failure.rank is None and failure.cause == root.cause
    followed = [one for one in suspects if not (own_end and one.cause == root.cause)]
    failure.symptoms = symptoms_of(followed, failure.rank)
    failure.domains, failure.next = list(CAUSES[failure.cause].domains), CAUSES[failure.cause].next
    if any(clue.hardware and clue.host == failure.host for clue in clues):
        _blame_memory(failure)
    return failure


def _weigh_hang(failure: Failure, hang: Hang, attempt: Attempt, root: Suspect) -> None:
    life, odd = root.life, set(hang.odd_ranks)
    stood = f"no step for {hang.seconds:.0f} s: {hang.summary}"
    failure.evidence.append(Evidence("hang", stood))
    unexplained = life.error is None and root.cause in ("killed", "terminated", "unknown")
    # NCCL's watchdog aborts the process, so Python sees no exception.
    aborted = life.code == -signal.SIGABRT and attempt.world_size > 1 and life.rank not in odd
    is_long = hang.seconds >= (ODD_RANK_SECONDS if odd else HANG_SECONDS)
    if hang.timed_out or (unexplained and is_long and not aborted):
        failure.cause, failure.message = "hang", stood
    elif unexplained and aborted:
        failure.cause, failure.message = "collective_timeout", f"{root.message} after {stood}"
    elif root.cause != "collective_timeout":
        return
    if not odd and failure.cause == "collective_timeout":  # then this rank is one that waited
        odd = {
            rank for group in hang.groups if life.rank not in group.ranks for rank in group.ranks
        }
    _blame(failure, [one for one in attempt.lives if one.rank in odd or attempt.world_size == 1])
    stacks = (group.frames for group in hang.groups if failure.rank in group.ranks)
    failure.frames = next(stacks, failure.frames)


def _weigh_timeout(failure: Failure, attempt: Attempt, suspects: list[Suspect]) -> None:
    """With no stacks, as after a short timeout: a rank that met no error then was not waiting."""
    soon = (one for one in suspects if one.at <= attempt.end + SIGNAL_SECONDS)
    waited = {one.life for one in soon if one.cause in SYMPTOMS}
    if len(attempt.lives) == attempt.world_size > 1:
        _blame(failure, [life for life in attempt.lives if life not in waited])


def _blame(failure: Failure, culprits: list[Life]) -> None:
    """The ranks that waited are not to blame, even where no other is known to be."""
    hosts = {life.host for life in culprits}
    failure.rank = culprits[0].rank if len(culprits) == 1 else None
    failure.host = hosts.pop() if len(hosts) == 1 else None


def _weigh_clues(failure: Failure, clues: list[Clue], attempt: Attempt, root: Suspect) -> None:
    """The first that can explain what the ranks showed names the cause."""
    life = root.life
    vanished = life.error is None and life.code is None and failure.cause == "killed"
    behind = BEHIND.get("unknown" if vanished else failure.cause, set())
    if life.error is None and root.follows == TOLD:
        behind = behind - {"user_error"}
    fitting = (
        clue
        for clue in clues
        if clue.cause in behind and (failure.cause != "user_error" or clue.rank == failure.rank)
    )
    if (clue := next(fitting, None)) and clue.cause and clue.cause != failure.cause:
        failure.cause, failure.message = clue.cause, f"{clue.evidence.text}; {failure.message}"
        _move(failure, clue, attempt)
        clues = [clue, *clues]
    texts = dict.fromkeys((clue.evidence.source, clue.evidence.text) for clue in clues)
    failure.evidence += [Evidence(*text) for text in texts][:MOST_EVIDENCE]


def _move(failure: Failure, clue: Clue, attempt: Attempt) -> None:
    """To the rank or host that the clue names, if the attempt has it."""
    if clue.cause in STOPS:
        failure.rank = failure.rank if attempt.world_size == 1 else None
    elif named := next((life for life in attempt.lives if life.rank == clue.rank), None):
        failure.rank, failure.host = named.rank, named.host
    elif clue.host != failure.host:
        there = [life.rank for life in attempt.lives if life.host == clue.host]
        if there:
            failure.rank, failure.host = there[0] if len(there) == 1 else None, clue.host


def _blame_memory(failure: Failure) -> None:
    if failure.cause in ("unknown", "killed", "dataloader_worker_killed"):
        failure.domains = [HARDWARE]
        failure.next = "Exclude this host: its memory had an uncorrectable error."


def _bill(timeline: Timeline, index: int) -> Bill:
    account = timeline.accounts[index]
    attempt, lost = account.attempt, account.lost_step_seconds
    idle = timeline.failure_cost(index) - lost
    detection = min(attempt.end - (attempt.last_step or attempt.end), idle)
    gap = max(timeline.offsets[index + 1] - timeline.position(index, attempt.end), 0.0)
    downtime = min(gap, idle - detection)
    return Bill(detection, downtime, idle - detection - downtime, lost)


def _of_logs(logs: tuple[Path, ...], tried: list[Attempt]) -> dict[int, list[Clue]]:
    from ettprobe.diagnosis.logs import attempts, verdict  # no scrape needs them

    clues = {}
    for index, episodes in attempts.by_attempt(logs, tried).items():
        found = verdict.explain_episodes(episodes)
        first, *rest = (
            Evidence("log", f"{one.log}:{one.line}: {one.text}") for one in found.evidence
        )
        clues[index] = [Clue(first, found.cause, found.host, found.rank), *map(Clue, rest)]
    return clues
