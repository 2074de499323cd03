"""What the hosts, their GPUs and Slurm recorded around a failure."""

import signal
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from ettprobe.diagnosis import signs
from ettprobe.journal.events import Device, GpuFault, Signal
from ettprobe.journal.host_events import HostCount, SlurmState
from ettprobe.journal.reader import Journal
from ettprobe.ledger.attempts import Attempt
from ettprobe.ledger.gpus import AFTERMATH_SECONDS
from ettprobe.ledger.lives import SIGNAL_SECONDS, Life
from ettprobe.ledger.report.failures import Evidence

E = TypeVar("E", GpuFault, HostCount, SlurmState)

LEAD_IN_SECONDS = 20.0  # before the last step: kernels are queued, and counters read late
OOM_SECONDS = 10.0  # a loader notices a dead worker within 5 s
MOST_WARNING_SECONDS = 600.0  # of `sbatch --signal`
MOST_EVENTS = 50  # of one kind, from one monitor
_COUNTERS = {
    "oom_kill": "host_oom",
    "ecc_uncorrected": "gpu_ecc",
    "row_remap_failed": "gpu_ecc",
    "down": "network",
    "link_downed": "network",
}
_SLURM_STATES = {
    "TIMEOUT": "time_limit",
    "DEADLINE": "time_limit",
    "PREEMPTED": "preemption",
    "REQUEUED": "preemption",
    "OUT_OF_MEMORY": "host_oom",
}
_SLURM_REASONS = {"TimeLimit": "time_limit", "DeadLine": "time_limit", "OutOfMemory": "host_oom"}


class Clue(NamedTuple):
    evidence: Evidence
    cause: str | None = None  # None where it is worth knowing, but proves nothing
    host: str | None = None  # None where it concerns the whole job
    rank: int | None = None
    hardware: bool = False  # a fault of the host that no cause names


class Clues:
    """Made once for all attempts. Most monitors have nothing to say, and then cost nothing."""

    def __init__(self, monitors: list[Journal]) -> None:
        self._by_host: dict[str, list[Journal]] = defaultdict(list)
        for monitor in monitors:
            if any(monitor.all(kind) for kind in (GpuFault, HostCount, SlurmState)):
                self._by_host[monitor.process.host].append(monitor)

    def of(self, attempt: Attempt, restart: Attempt | None) -> list[Clue]:
        """The weightiest first."""
        aftermath = _aftermath(attempt, restart)
        lives: dict[str, list[Life]] = defaultdict(list)
        for life in attempt.processes if self._by_host else ():
            lives[life.host].append(life)
        found: list[Clue] = []
        stops = list(_of_launchers(attempt, aftermath))
        for host in sorted(lives.keys() & self._by_host.keys()):
            for monitor in self._by_host[host]:
                seen = _Window(attempt, monitor, lives[host][0], aftermath)
                found += _of_host(seen, lives[host])
                stops += (_of_slurm(attempt, state) for state in seen.events(SlurmState))
        found.sort(key=lambda clue: (clue.rank is None, clue.cause == "illegal_memory_access"))
        return found + stops


def _aftermath(attempt: Attempt, restart: Attempt | None) -> float:
    """What happens once a quick restart trains is its own."""
    if restart is None or restart.fold is None or not restart.steps:
        return AFTERMATH_SECONDS
    gap = restart.fold.lead.wall(restart.fold.blocks[0].start) - attempt.end
    return min(max(gap, SIGNAL_SECONDS), AFTERMATH_SECONDS)


class _Window:
    """From a little before the last step until a little after the failure, on a watcher's clock."""

    def __init__(self, attempt: Attempt, watcher: Journal, beside: Life, aftermath: float) -> None:
        self._watcher, self._aftermath = watcher, aftermath
        offset = attempt.on_lead_clock(beside, watcher.wall(0.0))
        self.start, self.end = attempt.start - offset, attempt.end - offset
        self.since = max((attempt.last_step or 0.0) - offset - LEAD_IN_SECONDS, self.start)

    def events(self, kind: type[E]) -> list[E]:
        events = self._watcher.all(kind)
        since = self.start if kind is SlurmState else self.since
        # A counter is read late, and says itself since when it rose.
        until = self.end + (AFTERMATH_SECONDS if kind is HostCount else self._aftermath)
        low = bisect_left(events, since, key=lambda event: event.t)
        high = bisect_right(events, until, key=lambda event: event.t)
        return events[max(low, high - MOST_EVENTS) : high]


def _of_host(seen: _Window, lives: list[Life]) -> Iterator[Clue]:
    faults, counts, host = seen.events(GpuFault), seen.events(HostCount), lives[0].host
    if not faults and not counts:
        return
    devices = ((life.owner.last(Device), life.rank) for life in reversed(lives) if life.journal)
    ranks = {device.uuid: rank for device, rank in devices if device is not None}
    for fault in (fault for fault in faults if fault.uuid in ranks):
        gpu = f"the GPU of rank {ranks[fault.uuid]} on {host}"
        text, cause = f"{gpu} no longer answers", "gpu_lost"
        if fault.xid is not None:
            sign = signs.of_xid(fault.xid)
            text, cause = f"XID {fault.xid} on {gpu}", sign.cause if sign else ""
        yield Clue(Evidence("xid", text), cause or None, host, ranks[fault.uuid])
    for count in counts:
        if count.source == "gpu" and count.device not in ranks:
            continue
        # A later rise is the restart's. An OOM kill that the job outlived did not end it.
        if count.since > seen.end + SIGNAL_SECONDS:
            continue
        outlived = count.source == "cgroup" and count.t < seen.end - OOM_SECONDS
        yield Clue(
            Evidence(count.source, _describe(count, host, ranks.get(count.device))),
            None if outlived else _COUNTERS.get(count.counter),
            host,
            ranks.get(count.device),
            hardware=count.counter == "ue_count",
        )


def _describe(count: HostCount, host: str, rank: int | None) -> str:
    if count.source == "cgroup":
        processes = "1 process" if count.rise == 1 else f"{count.rise} processes"
        return f"the kernel's OOM killer ended {processes} in the job's cgroup on {host}"
    if count.counter == "down":
        return f"port {count.device} on {host} went down"
    device = {"gpu": f"the GPU of rank {rank}", "edac": f"memory controller {count.device}"}
    name = device.get(count.source, f"port {count.device}")
    return f"{count.counter} of {name} on {host} rose by {count.rise}"


def _of_launchers(attempt: Attempt, aftermath: float) -> Iterator[Clue]:
    for starter in attempt.starters:
        journal = starter.owner
        if journal.all(SlurmState):
            states = _Window(attempt, journal, starter, aftermath).events(SlurmState)
            yield from (_of_slurm(attempt, state) for state in states)
        for got in journal.all(Signal):
            if got.signal == signal.SIGHUP and got.pid is None:
                at = attempt.on_lead_clock(starter, journal.wall(got.t))
                if abs(at - attempt.end) <= 2 * SIGNAL_SECONDS:
                    yield Clue(
                        Evidence("signal", f"the job got SIGHUP on {starter.host}"), "hangup"
                    )


def _of_slurm(attempt: Attempt, state: SlurmState) -> Clue:
    """A job that is ending is COMPLETING whatever the reason. `scancel` leaves no other trace."""
    cause = _SLURM_STATES.get(state.state) or _SLURM_REASONS.get(state.reason)
    facts = [f"the job is {state.state}"] if state.state else []
    facts += [f"reason {state.reason}"] if state.reason not in ("", "None") else []
    if state.preempted or state.requeued:
        cause = cause or "preemption"
        facts.append("preempted" if state.preempted else "requeued")
    elif state.state in ("", "RUNNING") and state.seconds_left is not None:
        facts.append(f"{state.seconds_left:.0f} s before its time limit")
        warned = any(starter.terminated_at is not None for starter in attempt.starters)
        warning = min(MOST_WARNING_SECONDS, (attempt.end - attempt.start) / 5) * warned
        cause = "time_limit" if state.seconds_left <= warning else cause
    return Clue(Evidence("slurm", ", ".join(facts)), cause)
