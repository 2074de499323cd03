"""This host's part in a job of several hosts, from its own ranks' journals alone."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

import psutil

from ettprobe.diagnosis.assemble import Request, assemble
from ettprobe.journal import identity
from ettprobe.journal.events import End
from ettprobe.journal.reader import Journal, RunJournals
from ettprobe.ledger import book
from ettprobe.ledger.attempts import SILENCE_SECONDS
from ettprobe.ledger.lives import find_lives
from ettprobe.ledger.report import Report
from ettprobe.ledger.teams import find_teams
from ettprobe.monitor.watchdog import is_alive

# The first that is set holds: Slurm, Kubeflow, plain scripts, Indexed Jobs and MPI.
_NODE_INDEX = (
    "SLURM_NODEID",
    "PET_NODE_RANK",
    "NODE_RANK",
    "JOB_COMPLETION_INDEX",
    "OMPI_COMM_WORLD_RANK",
    "RANK",
)
_SEVERAL_NODES = re.compile(r"--(nnodes|nodes|num[-_](nodes|machines))[= ](?!1(:1)?( |$))")


class ThisHost:
    def __init__(self, run: Path, name: str) -> None:
        self._source = RunJournals(run, ranks_on=identity.host())
        self._name = name
        self._ledger = book.Ledger()
        self._ranks: list[Journal] = []
        self._gone: set[Journal] = set()
        self._space = identity.pid_space()
        self._led_with = -1  # the bytes of events at which rank 0 was last found here

    def refresh(self) -> None:
        self._ranks = self._source.refresh()

    def may_lead(self) -> bool:
        """Whether rank 0 is here, or was when the job last ran, or is expected here."""
        if (known := sum(rank.event_bytes for rank in self._ranks)) == self._led_with:
            return True
        teams = [{life.rank for life in team} for team in find_teams(find_lives(self._ranks)[0])]
        if not teams:
            return _is_first_node()
        # At a restart rank 0 may show after its neighbours. If it has moved, so have they.
        with_zero = next((team for team in reversed(teams) if 0 in team), set())
        if leads := bool(with_zero & teams[-1]):
            self._led_with = known
        return leads

    def at_work(self) -> list[Journal]:
        """A dead rank's number may be another host's by now."""
        return [rank for rank in self._ranks if rank not in self._gone and self._is_at_work(rank)]

    def _is_at_work(self, rank: Journal) -> bool:
        """In another container, its pid says nothing."""
        has_ended = rank.last(End) is not None
        if not has_ended and not (self._space and rank.process.pid_space == self._space):
            return time.time() - rank.wall(rank.last_record) < SILENCE_SECONDS
        if has_ended or not is_alive(rank):
            self._gone.add(rank)
        return rank not in self._gone

    def own_report(self, now: float) -> Report | None:
        """Of which only the ranks' own figures mean anything."""
        runs = self._ledger.runs(self.at_work(), now)
        return assemble(runs[-1], now, [], self._name, None, Request(brief=True)) if runs else None


def _is_first_node() -> bool:
    """Until a rendezvous decides, no host is: two that claimed to be would count twice."""
    commands, ranks = [f"--nnodes={os.environ.get('PET_NNODES', '1')}"], set()
    commands.append(" ".join(sys.orig_argv))  # the launcher hides its own from psutil
    for process in (launcher := psutil.Process(), *launcher.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            commands.append(" ".join(process.cmdline()))
            ranks.add(process.environ().get("GROUP_RANK"))  # torchrun's word to its workers
    if decided := ranks - {None}:
        return "0" in decided
    index = next((os.environ[name] for name in _NODE_INDEX if name in os.environ), None)
    if index is not None:
        return index == "0"
    return not any(_SEVERAL_NODES.search(command) for command in commands)
