"""Follows this host's ranks, to record a death that the rank itself cannot."""

import contextlib
import os
import time
from pathlib import Path

from ettprobe.journal.events import Device, End, Error, Exited, Rank, Watching
from ettprobe.journal.reader import Journal, RunJournals
from ettprobe.journal.urls import Url
from ettprobe.journal.writer import Writer
from ettprobe.ledger.attempts import SILENCE_SECONDS
from ettprobe.monitor import pulses
from ettprobe.monitor.watchdog import Watchdog, is_alive


class LocalRanks:
    def __init__(self, run: Path, journal: Writer, where: Path | Url | None = None) -> None:
        """`where` is the run as all hosts see it, if `run` is only a spool."""
        self.alive: list[Journal] = []
        self._ended: list[Journal] = []
        self._source = RunJournals(run, ranks_on=journal.process.host)
        self._journal = journal
        self._known: set[Path] = set()
        self._watchdog = Watchdog(where or run, journal)

    @property
    def ended(self) -> list[Journal]:
        """Those that no restart has followed, in whatever order they were found."""
        latest = max((rank.process.t for rank in (*self.alive, *self._ended)), default=0.0)
        return [rank for rank in self._ended if rank.last_record >= latest]

    def discover(self) -> None:
        space = self._journal.process.pid_space
        for rank in self.alive:
            with contextlib.suppress(OSError):
                rank.refresh_events()
        for rank in self._source.refresh_if_new():
            if rank.path not in self._known and space and rank.process.pid_space == space:
                self._known.add(rank.path)
                self._follow(rank)

    def poll(self, *, quick: bool = False) -> None:
        """A `quick` look can be fooled by a pid that is used again."""
        for rank in self.alive[:]:
            if rank.last(End) is not None:
                self._retire(rank)
            elif not (quick and _runs_a_program(rank.process.pid)) and not is_alive(rank):
                pulses.bury(rank.process, self._journal, time.monotonic())
                if _left_no_word(rank):
                    self._journal.event(Exited(time.monotonic(), rank.process.pid))
                self._retire(rank)

    def gpus(self) -> list[tuple[str, int]]:
        described = ((rank.last(Device), rank.last(Rank)) for rank in self.alive)
        return [(d.uuid, r.rank) for d, r in described if d is not None and d.uuid and r]

    def hold_rank_zero(self) -> bool:
        return any((placed := rank.last(Rank)) and placed.rank == 0 for rank in self.alive)

    def any_failed(self) -> bool:
        for rank in self.ended:
            end, error = rank.last(End), rank.last(Error)
            if (end is None or end.code) and not (error and error.type == "KeyboardInterrupt"):
                return True
        return False

    def _follow(self, rank: Journal) -> None:
        if rank.last(End) is not None:
            if rank.last_record > self._journal.process.t:  # it came and went between two looks
                self._ended.append(rank)
            return
        alive = is_alive(rank)
        if alive or time.monotonic() - rank.last_record < SILENCE_SECONDS:
            self._journal.event(Watching(rank.process.t, rank.process.pid))
            if alive:
                self.alive.append(rank)
                self._watchdog.watch(rank)
            else:  # nobody saw when it went
                pulses.bury(rank.process, self._journal, time.monotonic())
                if _left_no_word(rank):
                    self._journal.event(Exited(rank.last_record, rank.process.pid))
                self._ended.append(rank)

    def _retire(self, rank: Journal) -> None:
        self.alive.remove(rank)
        self._ended.append(rank)


def _runs_a_program(pid: int) -> bool:
    """No zombie does. It takes a fraction of the time that reading a process's state does."""
    try:
        return bool(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False


def _left_no_word(dead: Journal) -> bool:
    """It may have ended well since it was last read."""
    with contextlib.suppress(OSError):
        dead.refresh()
    return dead.last(End) is None
