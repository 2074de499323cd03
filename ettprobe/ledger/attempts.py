"""Groups processes into attempts, and decides how and when each attempt ended. Unix times."""

import signal
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar

from ettprobe.journal.events import Event, Seen
from ettprobe.journal.identity import ADDRESS_PREFIX
from ettprobe.journal.reader import Journal
from ettprobe.ledger.fold import UNSENT_SECONDS, Fold
from ettprobe.ledger.lives import Life, find_lives
from ettprobe.ledger.teams import BEAT_SECONDS, SKEW_SECONDS, find_teams

E = TypeVar("E", bound=Event)
Outcome = Literal["running", "finished", "failed", "interrupted", "stopped"]

SILENCE_SECONDS = 120.0
LAUNCHER_BEAT_SECONDS = 5.0
TICK_SECONDS = 0.01  # a process's start is known only to the kernel's tick


@dataclass(eq=False)
class Attempt:
    lives: list[Life]  # none if the launcher's child never became a rank
    starter: Life | None = None
    opens_launch: bool = False  # it is the first of all its starters
    closes_launch: bool = False
    opens_allocation: bool = False
    fold: Fold | None = None
    outcome: Outcome = "running"
    start: float = 0.0
    end: float = 0.0
    queued: float = 0.0  # of the downtime just before it: seconds without an allocation
    failed: list[Life] = field(default_factory=list)  # in the order in which they did

    @property
    def steps(self) -> int:
        return self.fold.steps if self.fold else 0

    @property
    def world_size(self) -> int:
        return self.lives[0].world_size if self.lives else 0

    @cached_property
    def journals(self) -> dict[int, Journal]:
        """The lowest rank's first."""
        return {life.rank: life.journal for life in self.lives if life.journal}

    @property
    def processes(self) -> list[Life]:
        return self.lives or [self.starter]  # type: ignore[list-item]

    @cached_property
    def starters(self) -> list[Life]:
        found = [self.starter, *(life.starter for life in self.lives)]
        return list(dict.fromkeys(filter(None, found)))

    @property
    def everyone(self) -> list[Life]:
        return self.lives + self.starters

    @property
    def sign(self) -> float:
        return max(self.on_lead_clock(life, life.ended or life.sign) for life in self.processes)

    @property
    def last_step(self) -> float | None:
        return self.fold.lead.wall(self.fold.blocks[-1].end) if self.fold and self.steps else None

    @property
    def declares_steps(self) -> bool:
        seen = self.fold.lead.all(Seen) if self.fold else []
        return any(event.part == "steps" and event.source == "step()" for event in seen)

    def is_live(self, now: float) -> bool:
        """No rank has ended or fallen silent. It needs no fold."""
        return all(one.ended is None and now - one.sign <= SILENCE_SECONDS for one in self.lives)

    def listen(self) -> None:
        """Catches up with its processes' latest rows."""
        for life in self.everyone:
            life.listen()
        self.__dict__.pop("_clocks", None)

    def events(self, type: type[E]) -> list[E]:
        return [event for journal in self.journals.values() for event in journal.all(type)]

    def is_same_job(self, other: "Attempt") -> bool:
        jobs = {life.owner.process.job for life in self.processes}
        ours = {job for job in jobs if job and not job.startswith(ADDRESS_PREFIX)}
        return any(life.owner.process.job in ours for life in other.processes)

    def is_same_command(self, other: "Attempt") -> bool:
        return bool(self._commands() & other._commands())

    def may_restart(self) -> bool:
        """Its launcher is still at work."""
        starter = self.starter
        alive = starter is not None and starter.ended is None and not starter.silent
        return alive and self.closes_launch

    def on_lead_clock(self, life: Life, time: float) -> float:
        """A time of one of its ranks or starters."""
        if life.host == self.lead.host:
            return self.lead.from_clock_of(life, time)
        witness, skew = self._clocks.get(life.host, (life, 0.0))
        return witness.from_clock_of(life, time) - skew

    @cached_property
    def lead(self) -> Life:
        journal = self.fold.lead if self.fold else None
        return next((life for life in self.lives if life.journal is journal), self.processes[0])

    @cached_property
    def _clocks(self) -> dict[str, tuple[Life, float]]:
        """By host: a rank that took steps there, and how far its clock is ahead of the lead's."""
        progress = self.fold.progress if self.fold else {}
        known = ((life, progress[life.rank]) for life in self.lives if life.rank in progress)
        return {life.host: (life, own.skew) for life, own in known if own.steps}

    def _commands(self) -> set[str]:
        return {(life.starter or life).owner.process.command for life in self.processes}


def group(journals: list[Journal]) -> list[Attempt]:
    """In the order in which they began."""
    ranks, launchers = find_lives(journals)
    attempts = [Attempt(lives, lives[0].starter) for lives in find_teams(ranks)]
    used = {life.starter for life in ranks}
    for launcher in sorted(launchers, key=lambda launcher: launcher.order):
        if launcher not in used and not any(_stands_by(launcher, one) for one in attempts):
            attempts.append(Attempt([], launcher))
    attempts.sort(key=lambda attempt: attempt.processes[0].order)
    # Rank 0 can move to another host at a restart, so every host's launcher counts.
    first = {one: attempt for attempt in reversed(attempts) for one in attempt.starters}
    last = {one: attempt for attempt in attempts for one in attempt.starters}
    for attempt in attempts:
        if attempt.starter is not None:
            attempt.opens_launch = all(first[one] is attempt for one in attempt.starters)
            attempt.closes_launch = last[attempt.starter] is attempt
    return attempts


def _stands_by(launcher: Life, attempt: Attempt) -> bool:
    """A launcher with no rank of its own, beside an attempt of the same job."""
    lead = attempt.starter or attempt.processes[0]
    until = max(map(_alive_until, (lead, attempt.processes[0])))
    during = launcher.order <= until and lead.order <= _alive_until(launcher)
    ours, theirs = launcher.owner.process, lead.owner.process
    if ours.allocation or theirs.allocation:
        return during and ours.allocation == theirs.allocation
    return during and (ours.job == theirs.job or ours.host != theirs.host)


def _alive_until(life: Life) -> float:
    return life.until + (LAUNCHER_BEAT_SECONDS if life.ended is None else 0.0)


def judge(attempts: list[Attempt], now: float) -> None:
    for index, attempt in enumerate(attempts):
        later = attempts[index + 1 :]
        for life in attempt.lives:
            life.silent = life.ended is None and _is_silent(life, now, later)
            if later:
                _end_before(life, later[0])
        if (starter := attempt.starter) and attempt.closes_launch and starter.ended is None:
            starter.silent = _is_silent(starter, now, later, LAUNCHER_BEAT_SECONDS)
        _judge(attempt, now)


def _end_before(life: Life, restart: Attempt) -> None:
    """A monitor sees a death at its next look, and a shell may restart the job sooner."""
    if life.ended is None or life.said_goodbye or life.code is not None:
        return
    earliest = max(life.sign - TICK_SECONDS, life.ended - BEAT_SECONDS)
    beside = (one for one in restart.processes + restart.starters if one.machine == life.machine)
    starts = (life.from_clock_of(one, one.start) for one in beside)
    life.ended = min([life.ended, *(start for start in starts if start >= earliest)])


def _is_silent(life: Life, now: float, later: list[Attempt], beat: float = 0.0) -> bool:
    """Dead without a record: long quiet, or quiet since before another attempt began."""
    sign, own = life.until, life.owner.process
    for other in later:
        began, until, theirs = other.lead.order, other.lead.until, other.lead.owner.process
        if own.job == theirs.job and own.allocation != theirs.allocation and began >= sign:
            return True  # a job is requeued only once all its processes are gone
        if began >= sign + beat and until > sign + BEAT_SECONDS + beat:
            return True
        if began >= sign - SKEW_SECONDS and until > sign + 2 * SKEW_SECONDS:
            return True
    return now - life.sign > SILENCE_SECONDS


def _judge(attempt: Attempt, now: float) -> None:
    starters = attempt.starters if attempt.opens_launch else []
    beside = (life for life in attempt.processes + starters if life.host == attempt.lead.host)
    attempt.start = min(attempt.on_lead_clock(life, life.start) for life in beside)
    lives = _heard(attempt)
    signs = {life: attempt.on_lead_clock(life, life.sign) for life in lives if life.silent}
    last_sign = max(signs.values(), default=0.0)
    for life, sign in signs.items():
        life.ended = life.sign + last_sign - sign
    times = {life: at for life in lives if (at := life.failed_at) is not None}
    times = {life: attempt.on_lead_clock(life, at) for life, at in times.items()}
    if times and not _launcher_clears(attempt, list(times)):
        attempt.failed = sorted(times, key=times.__getitem__)
        attempt.outcome, attempt.end = "failed", times[attempt.failed[0]]
    elif any(life.ended is None for life in lives) or attempt.may_restart():
        attempt.outcome, attempt.end = "running", max(now, attempt.sign)
    else:
        _judge_clean_end(attempt, lives)
    if attempt.outcome != "running" and _was_interrupted(attempt):
        attempt.outcome, attempt.failed = "interrupted", []
    attempt.end = max(attempt.end, attempt.start, attempt.last_step or 0.0)


def _heard(attempt: Attempt) -> list[Life]:
    """Less the ranks whose journals break off while the job trains on, as when a disk fills."""
    last_step, lives = attempt.last_step, attempt.processes
    if last_step is None:
        return lives
    others = [life for life in lives if life.ended is not None]
    finished = attempt.lead in others and all(life.failed_at is None for life in others)
    since = last_step - (BEAT_SECONDS if finished else UNSENT_SECONDS)
    return [
        life
        for life in lives
        if life.ended is not None or attempt.on_lead_clock(life, life.sign) >= since
    ]


def _launcher_clears(attempt: Attempt, dead: list[Life]) -> bool:
    """Ranks that left without a word, as by `os._exit(0)`, under a launcher that ended well."""
    unexplained = all(life.code is None and life.error is None for life in dead)
    starter = attempt.starter
    return unexplained and attempt.closes_launch and starter is not None and starter.code == 0


def _judge_clean_end(attempt: Attempt, lives: list[Life]) -> None:
    starter = attempt.starter
    attempt.outcome = "finished"
    attempt.end = max(attempt.on_lead_clock(life, life.ended or life.sign) for life in lives)
    if starter is None or not attempt.closes_launch or starter.ended is None:
        return
    # A rank cannot see its own `sys.exit(3)`. Where nobody else did, its launcher's status speaks,
    # unless that only tells of a SIGTERM which ended a shell or `srun` above the rank.
    unseen = dict.fromkeys(life.starter for life in lives if life.code is None)
    failed = [one for one in unseen if one is not None and one.code and not _was_terminated(one)]
    if failed:
        attempt.outcome, attempt.failed = "failed", failed
    else:
        attempt.end = max(attempt.end, attempt.on_lead_clock(starter, starter.ended))


def _was_terminated(starter: Life) -> bool:
    return starter.terminated_at is not None and starter.code == -signal.SIGTERM


def _was_interrupted(attempt: Attempt) -> bool:
    def in_time(life: Life, at: float | None) -> bool:
        # The others may fail first, as they lose the interrupted rank.
        latest = attempt.end + BEAT_SECONDS
        return at is not None and attempt.start <= attempt.on_lead_clock(life, at) <= latest

    pressed = any(in_time(one, one.interrupted_at) for one in attempt.starters)
    return pressed or any(
        one.was_interrupted and in_time(one, one.failed_at) for one in attempt.failed
    )
