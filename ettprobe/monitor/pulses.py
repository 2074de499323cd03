"""Reads a rank's pulse, and speaks for the rank while it cannot: see `journal/pulse.py`."""

import contextlib
import os
import re
import signal
import time
import weakref
from pathlib import Path

from ettprobe.journal import location, pulse
from ettprobe.journal.events import Process
from ettprobe.journal.stall_events import Crash, Going, Standing
from ettprobe.journal.text import clean
from ettprobe.journal.writer import Writer
from ettprobe.record import stacks

QUIET_SECONDS = 1.0  # five beats
DUMP_SECONDS = 5.0
MAX_DUMP_BYTES = 1 << 22
LITTER_SECONDS = 86400.0
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x(\w+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)

Frames = list[tuple[str, int, str]]  # innermost last


class Watched:
    def __init__(self, process: Process, journal: Writer) -> None:
        self.process, self._journal = process, journal
        self.pulse: pulse.Pulse | None = None
        self.activity = "start"
        self.idle = 0.0  # since its latest progress, less the time that the job was suspended
        self.stopped = False
        self.beat = False  # since the look before, so it is alive, and /proc need not say so
        self.replaced = False  # by another program, through `exec`
        self._path = pulse.path_of(process)
        self._fd: int | None = None
        self._quiet = 0.0  # since its latest beat
        self._moved_at = 0.0
        self._switches: int | None = None
        self._told: tuple[bool, bool] | None = None  # whether it was stopped, and was dumped
        self._left = False  # a dump showed it outside the training loop

    @property
    def limit(self) -> float:
        return self.pulse.limit if self.pulse else float("inf")

    @property
    def is_unexplained(self) -> bool:
        """It does not beat, and nothing says yet why, or where it stands."""
        return self._quiet >= QUIET_SECONDS and self._told is None

    def look(self, elapsed: float) -> None:
        old, new = self.pulse, self._read()
        self.beat = bool(old and new and new.beats != old.beats)
        was_stopped = self.stopped
        self.stopped = not self.beat and _state(self.process.pid) in ("T", "t")
        self.pulse = new
        if new is None or old is None:
            return
        if (new.steps, new.moves) != (old.steps, old.moves):
            self.idle = 0.0
            self._moved_at = time.monotonic() if new.steps == old.steps else 0.0
        self._quiet = self._quiet + elapsed if self.stopped == was_stopped else 0.0
        if self.beat:
            if self._told:
                self._journal.event(Going(time.monotonic(), self.process.pid))
            self._quiet, self._left, self._told, self._switches = 0.0, False, None, None
        if self._quiet >= QUIET_SECONDS and new.sentinel:
            self.replaced = not self._status(new)
            if self._quiet >= new.patience and not self.replaced:
                self._speak(new)
        self.activity = "shutdown" if self._left else pulse.ACTIVITIES[new.activity]

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGKILL)  # no handler could run, or finish a save

    def _read(self) -> pulse.Pulse | None:
        """The file stays open, as a clean-up of /dev/shm may remove it while the rank beats on."""
        with contextlib.suppress(OSError):
            if self._fd is None:
                self._fd = os.open(self._path, os.O_RDONLY)
                weakref.finalize(self, os.close, self._fd)
            return _pulse(self._fd)
        return None

    def _status(self, now: pulse.Pulse) -> str:
        """Of the thread that beats. Empty if there is none."""
        try:
            return Path(f"/proc/{self.process.pid}/task/{now.sentinel}/status").read_text("latin1")
        except OSError:
            return ""

    def _speak(self, now: pulse.Pulse) -> None:
        activity = pulse.ACTIVITIES[now.activity]
        dumps = not self.stopped and pulse.is_worth_a_stack(activity, self._quiet, now.limit)
        if self._told == (self.stopped, dumps) or not (self.stopped or self._waits_for_gil(now)):
            return
        self._told = self.stopped, dumps
        frames, whole = self._dump(now) if dumps else ([], False)
        self._left = whole and now.loop.is_left(frame[:2] for frame in frames)
        since, activity = max(now.since, self._moved_at), "shutdown" if self._left else activity
        event = Standing(time.monotonic(), now.steps, since, activity, _lines(frames))
        event.pid, event.held = self.process.pid, "stopped" if self.stopped else "gil"
        self._journal.event(event)

    def _waits_for_gil(self, now: pulse.Pulse) -> bool:
        """Such a thread sleeps and asks again every 5 ms, unlike a starved or frozen one."""
        status = self._status(now)
        switches = re.search(r"^voluntary_ctxt_switches:\s*([1-9]\d*)", status, re.MULTILINE)
        before, self._switches = self._switches, int(switches[1]) if switches else None
        asks = self._switches is None or before not in (None, self._switches)  # gVisor counts none
        return asks and "\tS (sleeping)" in status

    def _dump(self, now: pulse.Pulse) -> tuple[Frames, bool]:
        """`faulthandler` reads stacks without a lock, which is safe only while no Python runs.

        The signal goes to the thread that waits for the GIL, so no call of the trainer's is cut
        short. Should the holder let go meanwhile, it has to wait for that thread.
        """
        if self._fd is None or not now.answers or (start := _size(self._fd)) > MAX_DUMP_BYTES:
            return [], False
        masks = _masks(self._status(now))
        if not masks.get("SigCgt", True) or masks.get("SigBlk") or self._read() != now:
            return [], False  # the signal would kill it or reach another thread, or Python runs
        with contextlib.suppress(OSError):
            os.kill(now.sentinel, pulse.dump_signal())  # Linux prefers the thread of that id
            deadline, size = time.monotonic() + DUMP_SECONDS, start
            while time.monotonic() < deadline and (status := self._status(now)):
                is_dumping = _masks(status).get("SigBlk")  # as it is during its own handler
                before, size = size, _size(self._fd)
                if start < size == before and not is_dumping:
                    return _stack(_text(self._fd, start), now.thread)
                time.sleep(0.02)
        return [], False


def bury(process: Process, journal: Writer, at: float) -> None:
    """Records the stack that a fatal signal left, if one did, and removes the file."""
    with contextlib.suppress(OSError), open(path := pulse.path_of(process), "rb") as file:
        _, found, dump = _text(file.fileno(), pulse.LAYOUT.size).rpartition("Fatal Python error")
        if found:
            journal.event(Crash(at, process.pid, _lines(_frames(dump))))
        path.unlink()


def sweep() -> None:
    """Removes the files of ranks that died along with their monitors."""
    with contextlib.suppress(OSError):
        for path in location.private_folder(location.MEMORY).iterdir():
            if time.time() - path.stat().st_mtime > LITTER_SECONDS:
                path.unlink()


def _pulse(fd: int) -> pulse.Pulse | None:
    data = os.pread(fd, pulse.LAYOUT.size, 0)
    is_whole = len(data) == pulse.LAYOUT.size and any(data)
    return pulse.Pulse(*pulse.LAYOUT.unpack(data)) if is_whole else None


def _size(fd: int) -> int:
    return os.fstat(fd).st_size


def _text(fd: int, start: int) -> str:
    return os.pread(fd, 2 * MAX_DUMP_BYTES, start).decode(errors="replace")


def _masks(status: str) -> dict[str, bool]:
    """Whether the dump signal is in each of a thread's sets of signals."""
    masks = re.findall(r"^(Sig(?:Blk|Cgt)):\s*(\w+)", status, re.MULTILINE)
    return {name: bool(int(mask, 16) >> (pulse.dump_signal() - 1) & 1) for name, mask in masks}


def _state(pid: int) -> str | None:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1].decode()
    except OSError:
        return None


def _stack(dump: str, thread: int) -> tuple[Frames, bool]:
    """Of this thread, and whether no frame is left out."""
    for ident, body in _THREAD.findall(dump):
        if int(ident, 16) == thread:
            is_cut = "  ...\n" in body or not dump.endswith("\n")  # too deep, or no room for it
            return _frames(body), not is_cut
    return [], False


def _frames(text: str) -> Frames:
    found = reversed(_FRAME.findall(text))
    return [(path, int(line.strip("?") or 0), name) for path, line, name in found]


def _lines(frames: Frames) -> list[str]:
    theirs = [frame for frame in frames if not stacks.is_ours(frame[0])][-stacks.MAX_FRAMES :]
    return [clean(f"{path}:{line} in {name}", 300) for path, line, name in theirs]
