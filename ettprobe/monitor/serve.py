"""Follows many runs for `ettprobe serve`. A scrape reads no storage, so no run can hold it up."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

import msgspec
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ettprobe.analysis import Analysis
from ettprobe.journal import location
from ettprobe.journal.search import URLS_AT_ONCE, distinct
from ettprobe.journal.text import plain
from ettprobe.journal.urls import Url
from ettprobe.ledger import fleet
from ettprobe.ledger.report import Report
from ettprobe.monitor.pages import Subject
from ettprobe.monitor.rising import Rising
from ettprobe.views import prometheus

PATIENCE_SECONDS = 1.0  # then a slow read is left to finish by itself
SEARCH_SECONDS_PER_URL = 0.3  # an object store bills each listing

Place = Path | str
Say = Callable[[str], None]


class _Task:
    """Reads one place, in a thread of its own, and names each new error once."""

    def __init__(self, place: Place, say: Say) -> None:
        self.place, self._say = place, say
        self._thread: threading.Thread | None = None
        self.error: str | None = None

    def start(self) -> threading.Thread | None:
        if self._thread is not None and self._thread.is_alive():
            return None
        self._thread = threading.Thread(target=self._try, daemon=True)
        self._thread.start()
        return self._thread

    def _try(self) -> None:
        before = self.error
        try:
            self._read()
            self.error = None
        except Exception as error:
            self.error = location.why_unreadable(self.place, error)
            if self.error != before:
                self._say(plain(self.error))

    def _read(self) -> None:
        raise NotImplementedError


class _Root(_Task):
    found: Sequence[Place] = ()  # kept while the root cannot be read

    def _read(self) -> None:
        self.found = location.find_runs(self.place)


class _Folder(_Task):
    def __init__(self, place: Place, say: Say) -> None:
        super().__init__(place, say)
        self.name = ""
        self.as_of = 0.0
        self.families: dict[str, list[Metric]] = {}  # by the `run` label
        self.subjects: dict[str, Subject] = {}  # likewise
        self.ended_as: Hashable = None  # its name and fingerprint, while none of its runs lives
        self._live: Analysis | None = None
        self._files: set[str] = set()
        self._rising = Rising()

    def _read(self) -> None:
        now, name = time.time(), self.name
        # Taken before the reading, so that a record which arrives during it counts as a change.
        mark = None if self._live else (name, location.fingerprint(self.place))
        if mark is None or mark != self.ended_as:
            analysis = self._analysis()
            reports = _named(name, analysis.reports(now, brief=True))
            self.families = {one.run: list(self._rising.job_families(one)) for one in reports}
            lives = any(report.state == "running" for report in reports)
            self._live, self.ended_as = (analysis, None) if lives else (None, mark)
            self.subjects = {one.run: self._subject(one) for one in reports}
        self.as_of = now

    def _subject(self, report: Report) -> Subject:
        summary = msgspec.structs.replace(report, ranks=[], attempts=[], hangs=[])  # to stay small
        return Subject(self.place, None, report.run_number, summary, self.ended_as)

    def _analysis(self) -> Analysis:
        """A new one if the folder was made anew, as the old one remembers the old journals."""
        before = self._files
        if isinstance(self.place, Path):
            self._files = set(location.journal_names(self.place))
        if not before <= self._files:
            self._live = None
        return self._live or Analysis(self.place)


def _named(name: str, reports: list[Report]) -> list[Report]:
    """The run that the folder's monitor and `ettprobe report` show has the plain name."""
    main = max(reports, key=lambda one: (one.ett is not None, one.attempts[-1].started_at))
    return [
        msgspec.structs.replace(one, run=name if one is main else fleet.numbered(name, one))
        for one in reports
    ]


class FleetCollector(Collector):
    def __init__(self, roots: Sequence[Path | Url], say: Say) -> None:
        self._roots, self._say = [_Root(root, say) for root in roots], say
        self._folders: dict[str, _Folder] = {}
        self._next_search = 0.0
        # More threads would only take the interpreter from the scrapes, unless they wait.
        self._at_once = URLS_AT_ONCE if any(isinstance(root, Url) for root in roots) else 1

    def collect(self) -> list[Metric]:
        by_run: dict[str, list[Metric]] = {}
        for folder in self._folders.values():
            as_of = folder.as_of  # first, so that it is never newer than the figures
            for run, families in (folder.families or {folder.name: []}).items():
                by_run[run] = [*families, prometheus.freshness(run, as_of)]
        return prometheus.merged(family for families in by_run.values() for family in families)

    def subjects(self) -> dict[str, Subject]:
        """The runs that have pages, by their `run` label."""
        found: dict[str, Subject] = {}
        for folder in self._folders.values():
            unread = Subject(folder.place, summary=folder.error or "It is being read.")
            found |= folder.subjects or {folder.name: unread}
        return found

    def refresh(self) -> None:
        """Reads what is new in live runs and, when it is due, looks for new and resumed ones."""
        if time.monotonic() < self._next_search:
            due = [folder for folder in self._folders.values() if folder.ended_as is None]
        else:
            self._search()
            due = list(self._folders.values())
        _in_turn(due, self._at_once)

    def _search(self) -> None:
        _in_turn(self._roots, len(self._roots))
        places = distinct(place for root in self._roots for place in root.found)
        folders = {
            text: self._folders.get(text) or _Folder(place, self._say)
            for text, place in places.items()
        }
        for text, name in fleet.short_names(folders).items():
            folders[text].name = name
        self._folders = folders
        urls = sum(isinstance(place, Url) for place in places.values())
        self._next_search = time.monotonic() + urls * SEARCH_SECONDS_PER_URL


def _in_turn(tasks: Iterable[_Task], at_once: int) -> None:
    running: deque[threading.Thread] = deque()
    for task in tasks:
        if len(running) >= at_once:
            running.popleft().join(PATIENCE_SECONDS)
        running.extend(filter(None, [task.start()]))
    deadline = time.monotonic() + PATIENCE_SECONDS
    for thread in running:
        thread.join(max(deadline - time.monotonic(), 0))
