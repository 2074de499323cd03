"""`ettprobe run`: starts the job with the start-up hook, monitors it, and sums it up."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ettprobe import settings
from ettprobe.journal import identity, patience, slurm, spool
from ettprobe.journal.disk import DISK
from ettprobe.journal.events import End, Exited, Signal, Spawned
from ettprobe.journal.urls import DRIVERS, Url
from ettprobe.journal.writer import CLOSE_SECONDS, Writer, describe_error
from ettprobe.launch.child import Child, exit_as
from ettprobe.monitor import faults
from ettprobe.monitor.lock import Busy, host_lock, spool_lock
from ettprobe.monitor.slurm import Inquiry
from ettprobe.record import sidecar
from ettprobe.record.guard import say
from ettprobe.settings import Settings
from ettprobe.version import __version__

if TYPE_CHECKING:
    from ettprobe.monitor.upload import Uploader

BEAT_SECONDS = 2.0
HEAD_START_SECONDS = 0.1
LOCK_RETRY_SECONDS = 1.0
TROUBLE_SECONDS = 0.5  # to wait at the end, if the disk is full or a rank has waited in vain
LEAST_SECONDS = 1.0  # for a store that may be well, however long the job has waited
MONITOR_SHARE = 0.8  # of the wait, for its last export
SUMMARY_SECONDS = 10.0
HAND_ON_SECONDS = 0.3
ADVICE_RANK_SECONDS = 3e7  # beyond it, the GPUs' history would hold up the summary
OTHERS_SECONDS = 2.0  # for the last records of other tasks and hosts
POLL_SECONDS = 0.1
_NOISE = (signal.SIGWINCH, signal.SIGURG)


def run(command: Sequence[str], flags: Mapping[str, Any]) -> NoReturn:
    """Raises `SettingsError`, or `OSError` if the command cannot start. Else exits as it did."""
    if settings.disabled():
        exit_as(Child(command).wait(lambda number: None))
    chosen = _prepare(flags)
    process = identity.describe("launcher", __version__, command)
    journal = Writer(chosen.dir, process, lambda error: say(describe_error(error)), BEAT_SECONDS)
    began, child = time.monotonic(), Child(command)
    journal.event(Spawned(began, child.pid))
    journal.event(chosen.as_event())
    faults.install()
    journal.start()
    stop = threading.Event()
    monitor = _in_background("the monitor", lambda: _monitor(chosen, stop))
    upload, inquiry = _Upload(chosen), Inquiry(journal)

    def note(number: int) -> None:
        if number not in _NOISE:
            journal.event(Signal(time.monotonic(), number))
        if number == signal.SIGTERM and not slurm.is_later_task():
            faults.guarded("asking Slurm", inquiry.ask)

    code = child.wait(note)
    journal.event(Exited(time.monotonic(), child.pid, code))
    journal.event(End(time.monotonic(), code))
    stop.set()
    inquiry.wait()
    ending = _in_background("the summary", lambda: _end(chosen, journal, monitor, upload))
    _wait_unless_it_hangs(ending, chosen)
    _in_background("the upload", upload.hand_on).join(HAND_ON_SECONDS)  # if the spool hung
    exit_as(code)


def _end(chosen: Settings, journal: Writer, monitor: threading.Thread, upload: "_Upload") -> None:
    began, trouble = time.monotonic(), patience.trouble(journal.process)
    if not journal.close():
        say(patience.silence(chosen.dir))
        return
    troubled = bool(trouble) or journal.is_behind()
    # One deadline for the monitor, the upload and the summary's reading, or they would add up.
    deadline = began + (TROUBLE_SECONDS if troubled else _seconds_left(chosen))
    monitor.join(MONITOR_SHARE * _until(deadline))
    if upload.finish(deadline) and not troubled:
        deadline = max(deadline, time.monotonic() + LEAST_SECONDS)
    _in_background("the summary", lambda: _summarize(chosen, deadline)).join(SUMMARY_SECONDS)
    upload.close()  # only now, as the summary reads the spool


def _seconds_left(chosen: Settings) -> float:
    """Under `ettprobe run -- srun`, other nodes wait for the store from when our ranks end."""
    nodes = os.environ.get("SLURM_JOB_NODELIST")
    alone = slurm.step() is not None or nodes in (None, identity.host().partition(".")[0])
    if alone or chosen.destination is None:
        return sidecar.UPLOAD_SECONDS
    from ettprobe.journal.reader import RunJournals

    ranks = RunJournals(chosen.dir, ranks_on=identity.host()).refresh()
    waited = time.time() - max((rank.wall(rank.last_record) for rank in ranks), default=0.0)
    return max(sidecar.UPLOAD_SECONDS - max(waited, 0.0), LEAST_SECONDS)


def _until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.0)


def _wait_unless_it_hangs(ending: threading.Thread, chosen: Settings) -> None:
    ending.join(POLL_SECONDS)
    while ending.is_alive():
        if DISK.longest_wait() > CLOSE_SECONDS:
            say(patience.silence(chosen.dir))
            return
        ending.join(POLL_SECONDS)


def _prepare(flags: Mapping[str, Any]) -> Settings:
    os.environ[identity.LAUNCH_VARIABLE] = settings.new_id()
    os.environ[identity.LAUNCH_HOST_VARIABLE] = identity.host()
    os.environ[identity.STARTER_VARIABLE] = str(os.getpid())
    chosen = settings.resolve(say, flags=flags)
    settings.check_writable(chosen.dir)
    _check_destination(chosen)
    os.environ.update(chosen.environment())
    paths = (str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return chosen


def _check_destination(chosen: Settings) -> None:
    """Asks no store: one that is down now must not stop the job."""
    where = chosen.destination
    if isinstance(where, Path):
        settings.check_writable(where)
    elif isinstance(where, Url) and where.scheme not in DRIVERS:
        from ettprobe.journal.store import driver_of

        try:
            driver_of(where)
        except ValueError as error:
            raise settings.SettingsError(f"{where} {error}") from None


def _in_background(what: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=faults.guarded, args=(what, work), daemon=True)
    thread.start()
    return thread


def _monitor(chosen: Settings, stop: threading.Event) -> None:
    """Imports late, so that the job starts first. Takes over if the host's monitor ends."""
    stop.wait(HEAD_START_SECONDS)
    from ettprobe.monitor.service import Monitor

    while True:
        with contextlib.suppress(Busy), host_lock(chosen.dir):
            Monitor(chosen, say).run(lambda: False, stop)
        if stop.wait(LOCK_RETRY_SECONDS):
            return


class _Upload:
    """Does nothing for a run that is not spooled."""

    def __init__(self, chosen: Settings) -> None:
        self._chosen = chosen
        self._uploader: Uploader | None = None
        self._stored = chosen.destination is None
        self._needs_another = not self._stored
        self._starting = _in_background("the upload", self._start)

    def _start(self) -> None:
        if self._chosen.destination is None:
            return
        held: contextlib.ExitStack | None
        try:  # ahead of the slow imports: ranks that find it free take us for dead
            held = contextlib.ExitStack()
            held.enter_context(spool_lock(self._chosen.dir))
        except (Busy, OSError):
            held = None
        from ettprobe.monitor.upload import Uploader

        self._uploader = Uploader(self._chosen.dir, self._chosen.destination, say, held)

    def finish(self, deadline: float) -> bool:
        self._starting.join(_until(deadline))
        if self._uploader is not None:
            self._stored = self._uploader.finish(_until(deadline))
        return self._stored

    def close(self) -> None:
        if not self._stored:
            say(spool.left_behind(self._chosen.where, self._chosen.dir))
            self._needs_another = not (self._uploader and self._uploader.refused)
        elif self._uploader is not None:
            self._needs_another = self._uploader.close()
        self.hand_on()

    def hand_on(self) -> None:
        """Leaves a process behind for what the store lacks, or what others may yet write."""
        if self._needs_another:
            self._needs_another = False
            sidecar.start_uploader(self._chosen)


def _summarize(chosen: Settings, deadline: float) -> None:
    if slurm.is_later_task():
        return
    from ettprobe.monitor.service import analysis_of
    from ettprobe.views.phrases import summary

    analysis, launch = analysis_of(chosen), os.environ[identity.LAUNCH_VARIABLE]
    others_due = time.monotonic() + OTHERS_SECONDS
    while True:
        analysis.source.hurry(deadline)
        report = analysis.report(time.time(), launch=launch, brief=True)
        unread = chosen.destination and report.ranks and not report.lead_host
        if unread or report.lead_host not in (None, identity.host()):
            return  # once for the job, not once for each host
        unheard = chosen.destination and 0 < report.ranks_seen < report.world_size
        settled = report.state != "running" and not unheard
        if settled or analysis.source.error or time.monotonic() > min(others_due, deadline):
            break
        time.sleep(0.2)
    if report.world_size * report.wall_seconds < ADVICE_RANK_SECONDS:
        report = analysis.report(time.time(), launch=launch)
    if analysis.source.error:
        say(f"{chosen.where} could not be read, so other hosts and attempts may be missing here:")
    try:
        os.getcwd()
    except FileNotFoundError:  # deleted; the summary names the run from where we are
        os.chdir(Path(__file__).parent)
    for line in summary(report, chosen.where):
        say(line)
