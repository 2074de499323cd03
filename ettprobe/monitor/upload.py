"""Uploads this host's spool, from a thread of its own."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ettprobe.journal import identity, spool
from ettprobe.journal.events import End
from ettprobe.journal.reader import Journal, RunJournals
from ettprobe.journal.store import StoreError, open_store
from ettprobe.journal.urls import Url
from ettprobe.ledger.attempts import SILENCE_SECONDS
from ettprobe.monitor.lock import Busy, spool_lock
from ettprobe.monitor.upload_cutter import Cutter

SECONDS = 10.0  # leaves 5 s for the request, of the 15 s that a lost host may lose
RETRY_SECONDS = 1.0
POLL_SECONDS = 0.05
IDLE_POLL_SECONDS = 0.2  # for a rank's request, while the job goes on


class Uploader:
    """Of several on one host, the one with the spool's lock works for all."""

    def __init__(
        self,
        folder: Path,
        where: Path | Url,
        say: Callable[[str], None],
        held: contextlib.ExitStack | None = None,
    ) -> None:
        """`held` has the spool's lock, if the caller took it ahead of this module's imports."""
        self.refused = False  # the latest try failed in a way that will last
        self.working = threading.Event()  # it has the lock, or had it
        self._folder, self._where, self._say = folder, where, say
        self._held = held
        self._store = open_store(where, tries=1)
        self._failures = 0
        self._warned = False
        self._finishing = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ettprobe-upload", daemon=True)
        self._thread.start()

    def finish(self, seconds: float) -> bool:
        """Says if all that the spool holds was stored in time."""
        self._finishing = True
        return spool.hand_over(self._folder, seconds)

    def close(self, seconds: float = 0.5) -> bool:
        """Deletes the spool, if all of it is stored and all its processes have ended.

        Says if the spool needs another uploader. It looks after letting go of the lock, since a
        process that ends while the lock is held counts on its holder.
        """
        self._stop.set()
        self._thread.join(seconds)
        return self.working.is_set() and not self.refused and spool.has_records(self._folder)

    def _run(self) -> None:
        while not self._stop.is_set():
            held, self._held = self._held, None
            try:
                with held or spool_lock(self._folder):
                    self.working.set()
                    self._work(Cutter(self._folder))
            except Busy:
                self._stop.wait(POLL_SECONDS)
            except Exception as error:  # a full disk, say; it must not end the uploads
                self._warn(f"cannot use the spool {self._folder}: {error}")
                with contextlib.suppress(OSError):  # so that no exit waits for it
                    for request in spool.requests(self._folder):
                        spool.answer(request, False)
                self._stop.wait(RETRY_SECONDS)

    def _work(self, cutter: Cutter) -> None:
        due = ready = 0.0
        while True:
            requests, now = spool.requests(self._folder), time.monotonic()
            if now >= (ready if requests else due):
                stored = self._try(cutter)
                due = now + (SECONDS if stored or self.refused else RETRY_SECONDS)
                ready = now + (0 if stored else RETRY_SECONDS)
                for request in requests if stored or self.refused else ():
                    spool.answer(request, stored)
            if self._stop.wait(POLL_SECONDS if self._finishing else IDLE_POLL_SECONDS):
                break
        self._clear(cutter)
        cutter.remove_empty_folders()

    def _try(self, cutter: Cutter) -> bool:
        try:
            self._upload(cutter)
        except StoreError as error:
            self._failures, self.refused = self._failures + 1, error.lasting
            if error.lasting or self._failures > 1:  # one dropped connection is no news
                self._warn(error.reason)
            return False
        self._failures, self.refused = 0, False
        return True

    def _upload(self, cutter: Cutter) -> None:
        self._put(cutter)
        if cutter.closed:
            if self._finishing and not cutter.has_news():
                return  # the spool stays until `close`, for the summary
            self._clear(cutter)
        closing = self._finishing and not self._in_use()
        more = True
        while more:
            more = cutter.cut(closing)
            self._put(cutter)

    def _clear(self, cutter: Cutter) -> None:
        if cutter.closed:  # a process may have begun just before the last cut
            cutter.clear(self._in_use())

    def _in_use(self) -> set[str]:
        return {one.path.stem for one in RunJournals(self._folder).refresh() if not _is_over(one)}

    def _put(self, cutter: Cutter) -> None:
        for key, data in cutter.pending.items():
            self._store.put(key, data)
        if cutter.pending:
            cutter.stored()

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            self._say(f"cannot upload to {self._where} ({reason}); recording on, and trying again")


def _is_over(journal: Journal) -> bool:
    process = journal.process
    if journal.last(End) is not None:
        return True
    if not process.pid_space or process.pid_space != identity.pid_space():
        return time.time() - journal.wall(journal.last_record) > SILENCE_SECONDS
    started = identity.process_start(process.pid)
    return started is None or started > process.t + 1  # the pid was used again
