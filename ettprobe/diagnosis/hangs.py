"""Where the ranks stood while a step was overdue."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from ettprobe.diagnosis.places import NEVER, NO, Place, group, place_of
from ettprobe.journal.reader import Journal
from ettprobe.journal.stall_events import Crash, Going, Limits, Standing, TimedOut
from ettprobe.ledger.attempts import Attempt
from ettprobe.ledger.attribution import Account
from ettprobe.ledger.categories import Label
from ettprobe.ledger.fold import UNSENT_SECONDS
from ettprobe.ledger.lives import SAME_START_SECONDS, Life
from ettprobe.ledger.report.ranks import Hang
from ettprobe.ledger.timeline import Timeline

E = TypeVar("E", Standing, Going, TimedOut, Crash)

MOST_HANGS = 100  # of one attempt: the latest
# Compiling, saving and the like are slow by nature. Standing still in one for this long is a hang.
SLOW_ACTIVITY_SECONDS = 1800.0
KILL_SECONDS = 0.5  # for the error in comparing two hosts' clocks
_STALL = Label("stall")


@dataclass
class _Stand:
    """One rank in one overdue step. Times are on the lead's clock."""

    life: Life
    began: float
    said: Standing  # the latest
    until: float = math.inf


@dataclass
class _Episode:
    """Stands that overlap."""

    began: float
    until: float
    stands: dict[int, _Stand] = field(default_factory=dict)
    timed_out: bool = False
    judged: list[Hang] | None = None  # itself, if it is a hang


def hangs(timeline: Timeline) -> list[Hang]:
    """Oldest first."""
    found = timeline.each("hangs", lambda index: _hangs(index, timeline.accounts[index]))
    return [hang for some in found for hang, _ in some]


def ended_by(timeline: Timeline, index: int) -> Hang | None:
    """The hang that this attempt was in when it failed."""
    account = timeline.accounts[index]
    found = _hangs(index, account) if account.attempt.outcome == "failed" else []
    return found[-1][0] if found and found[-1][1] else None


def fatal_frames(life: Life) -> list[str]:
    """The stack at a fatal signal, such as SIGSEGV or SIGABRT."""
    return next((crash.frames for crash in _Seen().about(life, Crash)), [])


def hang_timeout(attempt: Attempt) -> float | None:
    """The `--hang-timeout` that it ran with."""
    limits = attempt.fold.lead.last(Limits) if attempt.fold else None
    return limits.seconds.get("step") if limits else None


class _Seen:
    """What monitors recorded of their ranks."""

    def __init__(self) -> None:
        self._by_pid: dict[tuple[Journal, type], dict[int | None, list[object]]] = {}

    def about(self, life: Life, kind: type[E]) -> Iterator[E]:
        born = life.owner.process.t - SAME_START_SECONDS  # a pid can be used again
        for watcher in life.watchers:
            if (watcher, kind) not in self._by_pid:
                by_pid = self._by_pid.setdefault((watcher, kind), {})
                for event in watcher.all(kind):
                    by_pid.setdefault(event.pid, []).append(event)
            for one in self._by_pid[watcher, kind].get(life.pid, ()):
                if isinstance(one, kind) and one.t >= born:
                    yield one


def _hangs(index: int, account: Account) -> list[tuple[Hang, bool]]:
    """Each with whether it lasted until the attempt's end."""
    attempt, found = account.attempt, []
    for episode in _known_episodes(attempt):
        is_last = episode.until == math.inf
        if episode.judged is None or (is_last and attempt.outcome == "running"):
            episode.judged = [_hang(attempt, episode)] if _is_hang(attempt, episode) else []
        for hang in episode.judged:
            if is_last or not _was_work(account, episode):
                found.append((msgspec.structs.replace(hang, attempt=index), is_last))
    return found[-MOST_HANGS:]


def _hang(attempt: Attempt, episode: _Episode) -> Hang:
    end = min(episode.until, attempt.end)
    starts = [_time(attempt, one.life, one.said.since) for one in episode.stands.values()]
    since = min(max(starts, default=episode.began), end)
    groups, odd, summary = group(_places(attempt, episode, end))
    ongoing = episode.until == math.inf and attempt.outcome == "running"
    return Hang(0, since, end - since, ongoing, summary, groups, odd, episode.timed_out)


def _was_work(account: Account, episode: _Episode) -> bool:
    """Such as a pause that comes at fixed intervals."""
    stand = episode.stands.get(account.attempt.lead.rank)
    return stand is not None and account.verdicts.get(stand.said.steps, _STALL) != _STALL


def _known_episodes(attempt: Attempt) -> list[_Episode]:
    if attempt.fold is None:
        return []
    journals = {one for life in attempt.lives for one in (life.owner, *life.watchers)}
    events = sum(len(one.all(kind)) for one in journals for kind in (Standing, Going, TimedOut))
    if not events:
        return []
    ends = sum(life.ended is not None for life in attempt.lives)
    state = events, ends, attempt.outcome, attempt.outcome == "running" or attempt.end
    return attempt.fold.memo.get("episodes", state, lambda: _episodes(attempt))


def _time(attempt: Attempt, life: Life, t: float) -> float:
    return attempt.on_lead_clock(life, life.owner.wall(t))


def _episodes(attempt: Attempt) -> list[_Episode]:
    seen = _Seen()
    stands = [stand for life in attempt.lives for stand in _stands(attempt, life, seen)]
    episodes: list[_Episode] = []
    for stand in sorted(stands, key=lambda stand: stand.began):
        if not episodes or stand.began > episodes[-1].until:
            episodes.append(_Episode(stand.began, stand.until))
        episodes[-1].until = max(episodes[-1].until, stand.until)
        episodes[-1].stands[stand.life.rank] = stand
    kills = ((life, one) for life in attempt.lives for one in seen.about(life, TimedOut))
    times = ((_time(attempt, life, kill.t), kill.seconds) for life, kill in kills)
    # A later one only cleared away the ranks that a failure had left waiting.
    starts = [at - seconds for at, seconds in times if at <= attempt.end + KILL_SECONDS]
    if starts and attempt.outcome == "failed":
        if not episodes or episodes[-1].until < math.inf:  # the ranks' own records are lost
            episodes.append(_Episode(max(starts), math.inf))
        episodes[-1].timed_out = True
    return episodes


def _stands(attempt: Attempt, life: Life, seen: _Seen) -> list[_Stand]:
    if life.journal is None:
        return []
    events: list[Standing | Going] = [*_in_full(life.journal), *seen.about(life, Standing)]
    if not events:
        return []
    events += (*life.journal.all(Going), *seen.about(life, Going))
    offset = _time(attempt, life, 0.0)
    stands: list[_Stand] = []
    stand, own = None, False
    for event in sorted(events, key=lambda event: event.t):
        at = event.t + offset
        if at > attempt.end:
            break  # those that wait for a dead rank do not hang
        if isinstance(event, Standing):
            if stand is None:
                stands.append(stand := _Stand(life, at, event))
            stand.said, own = event, own or event.pid is None
        elif stand is not None and (event.pid is None or not own):
            stand.until, stand, own = at, None, False
    if stand is not None and life.failed_at is None and life.ended is not None:
        stand.until = attempt.on_lead_clock(life, life.ended)
        if attempt.fold and attempt.fold.progress[life.rank].steps <= stand.said.steps:
            stands.pop()  # no step was under way after all
    return stands


def _in_full(journal: Journal) -> Iterator[Standing]:
    frames: list[str] = []
    for event in journal.all(Standing):
        frames = event.frames or frames
        yield msgspec.structs.replace(event, frames=frames) if event.again else event


def _is_hang(attempt: Attempt, episode: _Episode) -> bool:
    """Ranks that wait for another one's work, or for its save, do not hang."""
    if episode.timed_out:
        return True
    stands, end = episode.stands.values(), min(episode.until, attempt.end)
    training = [stand for stand in stands if stand.said.activity != "shutdown"]
    if any(_is_at_work(attempt, stand, end) for stand in training or stands):
        return False
    left = sum(_has_left(attempt, life, end) for life in attempt.lives if not _in(life, episode))
    # What the other ranks have to say may still be on its way.
    return len(stands) + left >= attempt.world_size or end - episode.began >= UNSENT_SECONDS


def _is_at_work(attempt: Attempt, stand: _Stand, end: float) -> bool:
    said = stand.said
    if said.moving or said.activity == "step":
        return said.moving
    is_long = end - _time(attempt, stand.life, said.since) >= SLOW_ACTIVITY_SECONDS
    return not (is_long and stand.until == math.inf and (said.frames or said.held))


def _in(life: Life, episode: _Episode) -> bool:
    return life.rank in episode.stands


def _has_left(attempt: Attempt, life: Life, by: float) -> bool:
    ended_well = life.ended is not None and life.failed_at is None
    return ended_well and attempt.on_lead_clock(life, life.ended or by) < by


def _places(attempt: Attempt, episode: _Episode, end: float) -> dict[int, tuple[Place, list[str]]]:
    places = {rank: (_place(one.said), one.said.frames) for rank, one in episode.stands.items()}
    for life in attempt.lives:
        if not _in(life, episode):
            where = "exited" if _has_left(attempt, life, end) else "not heard from"
            places[life.rank] = Place(where, waits=NEVER, word=""), []
    return places


def _place(said: Standing) -> Place:
    if said.held == "stopped":
        return Place("stopped by a signal", waits=NEVER, word="")
    if not said.frames:
        return Place("C code" if said.held else said.activity, waits=NEVER if said.held else NO)
    place = place_of(tuple(said.frames))
    # A wait for another rank lets go of the GIL. One that left the loop early is to blame too.
    return place._replace(waits=NEVER) if said.held or said.activity == "shutdown" else place
