"""The life of each process, from its own journal and from those that watched it. Unix times."""

import signal
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ettprobe.journal.events import End, Error, Exited, Rank, Seen, Signal, Spawned, Watching
from ettprobe.journal.reader import Journal

SAME_START_SECONDS = 2.0
SIGNAL_SECONDS = 1.0  # a signal to every process can end a rank before its launcher notes it


@dataclass(eq=False)
class Life:
    owner: Journal  # its own, or its starter's if it never wrote one
    pid: int
    start: float
    sign: float  # when it was last known to be alive
    rank: int = 0
    world_size: int = 1
    rendezvous: str | None = None
    journal: Journal | None = None
    ended: float | None = None
    code: int | None = None
    said_goodbye: bool = False
    error: Error | None = None
    told_to_stop: float | None = None  # by torchrun's agent, or with the whole job
    silent: bool = False
    starter: "Life | None" = None  # `ettprobe run`, or the parent that spawned the ranks
    interrupted_at: float | None = None
    terminated_at: float | None = None  # when a launcher got SIGTERM
    set_back: float = 0.0  # how far its host's clock was, since earlier processes started
    watchers: list[Journal] = field(default_factory=list)  # those of the processes that saw it
    witnesses: list[Journal] = field(default_factory=list)  # each record there is a sign of it

    def __post_init__(self) -> None:
        self.host = self.owner.process.host
        # Processes of one host and boot share a monotonic clock, whatever the wall clock did.
        self.machine = self.host, self.owner.process.pid_space.partition("-")[0]

    @property
    def order(self) -> float:
        """Its start, had its host's clock never been set back."""
        return self.start + self.set_back

    @property
    def until(self) -> float:
        """Its end or latest sign, on that same clock."""
        return (self.ended or self.sign) + self.set_back

    def listen(self) -> None:
        for journal in self.witnesses:
            self.sign = max(self.sign, self.owner.wall(journal.last_record))

    def from_clock_of(self, other: "Life", time: float) -> float:
        if other.machine != self.machine:
            return time
        return time + (self.owner.process.epoch - other.owner.process.epoch)

    @property
    def failed_at(self) -> float | None:
        if self.error is not None:
            return self.owner.wall(self.error.t)
        died = self.code != 0 if self.code is not None else not self.said_goodbye
        return self.ended if died else None

    @property
    def was_interrupted(self) -> bool:
        by_ctrl_c = self.error is not None and self.error.type == "KeyboardInterrupt"
        return by_ctrl_c or self.code in (-signal.SIGINT, 128 + signal.SIGINT)


@dataclass(eq=False)
class _Sighting:
    """What a launcher, an agent or a monitor knows of one process."""

    watcher: Journal
    began: Spawned | Watching
    exit: Exited | None = None
    signalled: Signal | None = None
    matched: bool = False


def find_lives(journals: list[Journal]) -> tuple[list[Life], list[Life]]:
    """The ranks, by start, and the launchers."""
    sightings: dict[tuple[str, str, int], list[_Sighting]] = defaultdict(list)
    for journal in journals:
        for sighting in _sightings(journal):
            sightings[_key(journal, sighting.began.pid)].append(sighting)
    ranks = [_own_life(journal) for journal in journals if journal.process.role == "rank"]
    for life in ranks:
        for sighting in sightings.get(_key(life.owner, life.pid), ()):
            if abs(sighting.began.t - life.owner.process.t) < SAME_START_SECONDS:
                _apply(life, sighting)
    for sighting in (one for many in sightings.values() for one in many if not one.matched):
        _add_unrecorded(ranks, sighting)
    launchers = [_launcher(journal) for journal in journals if journal.process.role == "launcher"]
    _note_clock_steps(ranks + launchers)
    return sorted(_with_starters(ranks, launchers), key=lambda life: life.order), launchers


def _note_clock_steps(lives: list[Life]) -> None:
    highest: dict[tuple[str, str], float] = {}
    for life in sorted(lives, key=lambda life: life.owner.process.t):
        epoch = life.owner.process.epoch
        highest[life.machine] = max(highest.get(life.machine, epoch), epoch)
        life.set_back = highest[life.machine] - epoch


def _key(journal: Journal, pid: int) -> tuple[str, str, int]:
    return journal.process.host, journal.process.pid_space, pid


def _sightings(journal: Journal) -> Iterator[_Sighting]:
    if journal.process.role == "rank":
        return
    events: list[Spawned | Watching | Exited | Signal] = []
    for kind in (Spawned, Watching, Signal, Exited):
        events += journal.all(kind)
    latest: dict[int | None, _Sighting] = {}
    for event in sorted(events, key=lambda event: event.t):
        if isinstance(event, (Spawned, Watching)):
            latest[event.pid] = _Sighting(journal, event)
            yield latest[event.pid]
        elif (sighting := latest.get(event.pid)) is None or sighting.exit is not None:
            continue
        elif isinstance(event, Exited):
            sighting.exit = event
        elif sighting.signalled is None:
            sighting.signalled = event


def _own_life(journal: Journal) -> Life:
    process = journal.process
    life = Life(journal, process.pid, journal.wall(process.t), journal.wall(journal.last_record))
    life.journal, life.witnesses, life.error = journal, [journal], journal.last(Error)
    if rank := journal.last(Rank):
        life.rank, life.world_size, life.rendezvous = rank.rank, rank.world_size, rank.rendezvous
    if end := journal.last(End):
        life.ended, life.code, life.said_goodbye = journal.wall(end.t), end.code, True
    return life


def _apply(life: Life, sighting: _Sighting) -> None:
    sighting.matched = True
    watcher, exit = sighting.watcher, sighting.exit
    life.watchers.append(watcher)
    wall = life.owner.wall  # the watcher may have read the wall clock before it was stepped
    if sighting.signalled is not None:
        life.told_to_stop = life.told_to_stop or wall(sighting.signalled.t)
    if exit is None:
        if not life.said_goodbye:  # a watcher's heartbeat vouches for what it watches
            life.witnesses.append(watcher)
            life.listen()
        return
    # A parent knows best, then the monitor that saw it alive for longest.
    if not life.said_goodbye and (exit.code is not None or life.code is None):
        seen = wall(exit.t)
        life.ended = seen if exit.code is not None else max(seen, life.ended or seen)
    if life.code is None:
        life.code = exit.code


def _add_unrecorded(ranks: list[Life], sighting: _Sighting) -> None:
    """torchrun started a rank that wrote no journal under that pid."""
    began, watcher = sighting.began, sighting.watcher
    if not isinstance(began, Spawned) or began.rank is None or began.world_size is None:
        return
    start = watcher.wall(began.t)
    end = sighting.exit.t if sighting.exit else float("inf")
    for life in ranks:  # a wrapper script's child, perhaps
        own = life.owner.process
        same_job = (own.host, own.launch) == (watcher.process.host, watcher.process.launch)
        if same_job and life.journal and life.rank == began.rank and began.t <= own.t <= end:
            _apply(life, sighting)
            return
    ranks.append(Life(watcher, began.pid, start, start, began.rank, began.world_size))
    _apply(ranks[-1], sighting)


def _launcher(journal: Journal) -> Life:
    life = _own_life(journal)
    life.journal = None
    if exit := journal.last(Exited):
        life.ended, life.code = journal.wall(exit.t), exit.code
    first = {event.signal: journal.wall(event.t) for event in reversed(journal.all(Signal))}
    life.interrupted_at, life.terminated_at = first.get(signal.SIGINT), first.get(signal.SIGTERM)
    return life


def _with_starters(ranks: list[Life], launchers: list[Life]) -> list[Life]:
    """A process that only spawned the ranks, inside `track`, is their starter and no rank."""
    by_id = {launcher.owner.process.launch: launcher for launcher in launchers}
    by_pid = {_key(life.owner, life.pid): life for life in ranks if life.journal}
    parents = set()
    for life in ranks:
        parent = by_pid.get(_key(life.owner, life.owner.process.parent)) if life.journal else None
        if parent is not None and _only_spawned(parent, life):
            life.starter = parent
            parents.add(parent)
        life.starter = by_id.get(life.owner.process.launch, life.starter)
        _note_termination(life)
    return [life for life in ranks if life not in parents]


def _note_termination(life: Life) -> None:
    """A scheduler's SIGTERM to the launcher explains the end of each rank that was alive."""
    if life.starter is None or life.starter.terminated_at is None:
        return
    at = life.from_clock_of(life.starter, life.starter.terminated_at)
    if life.error is None and life.code in (None, -signal.SIGTERM):
        at -= SIGNAL_SECONDS
    if life.start <= at + SIGNAL_SECONDS and at <= (life.ended or at):
        life.told_to_stop = min(life.told_to_stop or at, at)


def _only_spawned(parent: Life, child: Life) -> bool:
    # Lightning's rank 0 starts the other ranks, and is one of them.
    is_peer = parent.world_size == child.world_size and parent.rank != child.rank
    during = parent.start <= child.start <= (parent.ended or child.start)
    trains = any(seen.part == "steps" for seen in parent.owner.all(Seen))
    return during and not is_peer and not trains
