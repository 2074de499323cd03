"""The monitor's work. Its faults end no job."""

import functools
import itertools
import threading
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry

from ettprobe.analysis import Analysis
from ettprobe.journal import identity
from ettprobe.journal.events import End
from ettprobe.journal.writer import Writer
from ettprobe.ledger.report import Report
from ettprobe.monitor import export, headline
from ettprobe.monitor.gpus import GpuSampler
from ettprobe.monitor.host import HostWatch
from ettprobe.monitor.listener import Listener
from ettprobe.monitor.metrics import RunCollector
from ettprobe.monitor.ranks import LocalRanks
from ettprobe.settings import Settings
from ettprobe.version import __version__

POLL_SECONDS = 0.1
POLLS_PER_DISCOVERY = 5
DISCOVERIES_PER_FULL_POLL = 8
BEAT_SECONDS = 2.0


@functools.cache
def analysis_of(settings: Settings) -> Analysis:
    """One for the process, so that the summary need not read again what the monitor has."""
    return Analysis(settings.where, live=settings.dir if settings.destination else None)


class Monitor:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings, self._say = settings, say
        process = identity.describe("monitor", __version__, [])
        self.journal = Writer(settings.dir, process, lambda error: None, BEAT_SECONDS)
        self._gpus = GpuSampler(self.journal)
        self._host = HostWatch(self.journal)
        self.ranks = LocalRanks(settings.dir, self.journal, settings.where)
        self.collector = RunCollector(settings.dir, self._gpus, analysis_of(settings))
        registry = CollectorRegistry()
        registry.register(self.collector)
        self._listener = Listener(settings, registry, self.journal, say)

    def run(self, done: Callable[[], bool], stop: threading.Event) -> None:
        """Works until `stop` is set, or `done` says so after a look at the ranks."""
        self.journal.start()
        self._host.start()
        self._listener.start()
        self._gpus.start()
        job = (self._settings.dir, self._job_report, stop)
        publisher = threading.Thread(target=headline.publish, args=job, daemon=True)
        publisher.start()
        closed = threading.Event()
        sending = (self._settings, self.collector, self._say, closed)
        exporter = threading.Thread(target=export.export, args=sending, daemon=True)
        exporter.start()
        try:
            for turn in itertools.cycle(range(DISCOVERIES_PER_FULL_POLL)):
                if stop.is_set():
                    break
                self._look(quick=turn > 0)
                if done():
                    break
                for _ in range(POLLS_PER_DISCOVERY - 1):
                    stop.wait(POLL_SECONDS)
                    self._poll(quick=True)
                stop.wait(POLL_SECONDS)
            self._look()
        finally:
            stop.set()
            self._gpus.close()
            self._host.close()
            self.journal.event(End(time.monotonic(), 0))
            self.journal.close()
            closed.set()
            publisher.join(POLL_SECONDS)
            exporter.join(export.TIMEOUT_SECONDS)
            self._listener.close()

    def _job_report(self) -> Report | None:
        return self.collector.fresh_report() if self.ranks.hold_rank_zero() else None

    def _poll(self, *, quick: bool = False) -> None:
        self.ranks.poll(quick=quick)
        self._host.follow(self.ranks)

    def _look(self, *, quick: bool = False) -> None:
        try:
            self.ranks.discover()
        except OSError as error:
            self._say(f"the monitor cannot read {self._settings.dir} ({error.strerror})")
        self._poll(quick=quick)
        for uuid, rank in self.ranks.gpus():
            self._gpus.watch(uuid, rank)
