"""Hosts that fail or straggle more than chance allows. docs/fleets.md describes each field."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from ettprobe.diagnosis.failure_rates import chance_of_at_least
from ettprobe.diagnosis.stragglers import GARBAGE
from ettprobe.ledger.fleet import Unreadable
from ettprobe.ledger.report import SCHEMA, Report
from ettprobe.ledger.report.failures import Failure

FALSE_ALARMS = 0.05  # the chance of naming any host at all, where all are alike
LEAST_EVENTS = 2
BEYOND_PEERS = 1.5  # times its even share of the failures of the jobs that it was in
# The rank that reports one of these is as likely a victim as the culprit.
_SECONDHAND = ("peer_lost", "collective_timeout", "rendezvous", "storage", "corrupt_checkpoint")
_NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


class Host(msgspec.Struct):
    host: str
    hours: float = 0.0  # in attempts
    runs: int = 0  # with other ranks, so in which it could have straggled
    failures: int = 0
    expected_failures: float = 0.0
    failure_p: float = 1.0  # the chance of so many or more, before correcting for many hosts
    causes: dict[str, int] = {}
    straggles: int = 0  # runs
    expected_straggles: float = 0.0
    straggle_p: float = 1.0
    suspect: bool = False


class Hosts(msgspec.Struct, kw_only=True):
    schema: int = SCHEMA
    runs: int
    failures: int  # that a host can have caused
    other_failures: int
    threshold: float  # of either p
    hosts: list[Host]  # the least likely first
    exclude: list[str]  # for Slurm
    unreadable: list[Unreadable] = []


def is_hosts_fault(failure: Failure) -> bool:
    """Whether it can be: not only the user's or the scheduler's."""
    possible = "hardware" in failure.domains or "software" in failure.domains
    return possible and failure.cause not in _SECONDHAND


def compare(reports: Iterable[Report]) -> Hosts:
    hosts: dict[str, Host] = {}
    # By host, in attempts that had other hosts too: its failures, and an even share of all.
    among_peers: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    runs = every_failure = 0
    for report in reports:
        runs, every_failure = runs + 1, every_failure + len(report.failures)
        _add_exposure(hosts, report)
        for failure, peers in _blamed(report):
            host = hosts[str(failure.host)]
            host.failures += 1
            host.causes = dict(Counter(host.causes) + Counter([failure.cause]))
            for peer in peers if len(peers) > 1 else ():
                among_peers[peer][0] += peer == host.host
                among_peers[peer][1] += 1 / len(peers)
    found = list(hosts.values())
    threshold = weigh(found)
    for host in found:
        own, even = among_peers[host.host]
        # A job that fails often makes all its hosts look bad, and none worse than the others.
        if host.straggle_p > threshold and own > host.failures / 2 and own < BEYOND_PEERS * even:
            host.suspect = False
    found.sort(key=lambda host: (not host.suspect, min(host.failure_p, host.straggle_p), host.host))
    failures = sum(host.failures for host in found)
    return Hosts(
        runs=runs,
        failures=failures,
        other_failures=every_failure - failures,
        threshold=threshold,
        hosts=found,
        exclude=sorted(set(filter(None, (node_name(h.host) for h in found if h.suspect)))),
    )


def weigh(hosts: list[Host]) -> float:
    """Tests each host's counts against its share of the exposure. Returns Bonferroni's limit."""
    hours, runs = sum(host.hours for host in hosts), sum(host.runs for host in hosts)
    failures, straggles = sum(h.failures for h in hosts), sum(h.straggles for h in hosts)
    threshold = FALSE_ALARMS / max(len(hosts) * (bool(failures) + bool(straggles)), 1)
    for host in hosts:
        of_hours, of_runs = host.hours / (hours or 1), host.runs / (runs or 1)
        host.expected_failures, host.expected_straggles = failures * of_hours, straggles * of_runs
        if host.failures >= LEAST_EVENTS:
            host.failure_p = chance_of_at_least(host.failures, failures, of_hours)
        if host.straggles >= LEAST_EVENTS:
            host.straggle_p = chance_of_at_least(host.straggles, straggles, of_runs)
        host.suspect = min(host.failure_p, host.straggle_p) <= threshold
    return threshold


def node_name(host: str) -> str | None:
    """Slurm's default, the short host name. None for one that a shell or Slurm would interpret."""
    if not _NODE_NAME.fullmatch(host):
        return None
    return host if host.replace(".", "").isdigit() else host.partition(".")[0]


def _add_exposure(hosts: dict[str, Host], report: Report) -> None:
    stragglers = {one.host for one in report.stragglers if one.reason != GARBAGE}
    trained: set[str] = set()
    for attempt in report.attempts:
        seconds = attempt.seconds
        if window := report.window:
            ended = min(attempt.started_at + seconds, window.until)
            seconds = ended - max(attempt.started_at, window.since)
        for name in attempt.hosts if seconds >= 0 else ():
            hosts.setdefault(name, Host(name)).hours += seconds / 3600
            if attempt.world_size > 1 and (attempt.steps.kept or attempt.steps.lost):
                trained.add(name)
    for name in trained:
        hosts[name].runs += 1
        hosts[name].straggles += name in stragglers


def _blamed(report: Report) -> Iterator[tuple[Failure, list[str]]]:
    """With the hosts of its attempt. A restart that fails alike before any step is no news."""
    before = None
    for failure in report.failures:
        attempt = report.attempts[failure.attempt]
        trained = attempt.steps.kept or attempt.steps.lost
        again = before == (failure.attempt - 1, failure.host, failure.cause) and not trained
        before = failure.attempt, failure.host, failure.cause
        known = failure.host in attempt.hosts and (
            failure.rank is not None or len(attempt.hosts) < 2
        )
        if known and not again and is_hosts_fault(failure):
            yield failure, attempt.hosts
