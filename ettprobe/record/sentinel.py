"""A thread that keeps the rank's pulse, and notes where the rank stands while a step is overdue.

It never touches the run's folder. So when its beats stop, something holds the GIL.
"""

from __future__ import annotations

import contextlib
import math
import signal
import sys
import threading
import time
from collections import Counter, deque
from typing import TYPE_CHECKING

from ettprobe.journal import pulse, stall_events
from ettprobe.journal.rows import FIXED_SPANS
from ettprobe.journal.stall_events import Going, Limits, Standing
from ettprobe.journal.writer import TICK_SECONDS
from ettprobe.record import dumps, guard, loops, stacks
from ettprobe.record.lengths import Lengths

if TYPE_CHECKING:
    from ettprobe.record.recorder import Recorder

PART = "hangs"
SAMPLES = 25
# Twice proves nothing: many trainers validate both before and after their first step.
STEPS_IN_A_ROW = 3
_ACTIVITY_OF = {
    FIXED_SPANS["data_wait"]: "step",
    FIXED_SPANS["first_batch"]: "start",
    FIXED_SPANS["compile"]: "compile",
    FIXED_SPANS["eval"]: "eval",
    FIXED_SPANS["checkpoint_save"]: "save",
    FIXED_SPANS["checkpoint_load"]: "start",
}

_Said = tuple[str, stacks.Frames, bool]  # the activity, the stack, and whether it moves


class Sentinel:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._path = pulse.path_of(recorder.journal.process)
        self._fd = dumps.open_file(self._path)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ettprobe-sentinel", daemon=True)
        self._id = self._beats = self._changes = 0
        self._limits: dict[str, float] = {}
        self._activity = "start"
        self._entered: dict[int, tuple[int, int]] = {}  # by kind: in which step, and the streak
        self._loop = pulse.Loop()
        self._left_at = -1  # in steps: when the training thread was found outside the loop
        self._lengths = Lengths()
        self._patience = stall_events.OVERDUE_SECONDS
        self._idle = 0.0
        self._wait = _Wait(recorder)

    def start(self) -> None:
        recorder = self._recorder
        recorder.on_phase = self._phase_changed
        recorder.on_step.append(self._step_ended)
        recorder.on_close.append(self._close)
        self._read_limits()
        self._thread.start()
        self._id = self._thread.native_id or 0
        self._publish()

    def _close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(1.0)
        self._id, self._limits = 0, {}
        self._publish()
        with contextlib.suppress(OSError):
            self._path.unlink()
        dumps.let_go()

    def _step_ended(self) -> None:
        try:
            # A step in no loop, such as one for the last gradients, comes after the known loop.
            self._loop = loops.around(sys._getframe(1)) or self._loop
            self._publish()
        except Exception as error:
            guard.fail(PART, error)

    def _phase_changed(self, entered: int | None) -> None:
        """On the training thread, as C code may hold the GIL from here on."""
        if entered is None:
            keeps_stepping = True
        elif entered in _ACTIVITY_OF:
            self._changes += entered == FIXED_SPANS["first_batch"]
            keeps_stepping = False
        else:
            steps = self._recorder.steps
            last, streak = self._entered.get(entered, (-2, 0))
            if last != steps:
                streak = streak + 1 if last == steps - 1 else 1
                self._entered[entered] = steps, streak
            keeps_stepping = streak >= STEPS_IN_A_ROW
        if not (keeps_stepping and self._activity == "step") and self._activity != self._doing():
            self._publish()

    def _doing(self) -> str:
        recorder, found = self._recorder, "step"
        for span in recorder.open[:]:
            activity = _ACTIVITY_OF.get(span.kind)
            # A phase that every step has, such as "forward", is a part of the step.
            if activity is None and self._entered.get(span.kind, (0, 0))[1] < STEPS_IN_A_ROW:
                activity = "phase"
            if activity not in (None, "step") and not span.encloses:
                found = activity
        if found in ("step", "phase") and not recorder.steps:
            return "start"
        return "shutdown" if self._left_at == recorder.steps else found

    def _publish(self) -> None:
        recorder, activity = self._recorder, self._doing()
        self._changes += activity != self._activity
        self._activity = activity
        # A batch is progress in an eval or a fast-forward, but a loop of retries draws them too.
        moves = self._changes + recorder.backwards + recorder.draws * (activity != "step")
        blind = PART in guard.broken or "steps" in guard.broken
        limit = math.inf if blind else self._limits.get(activity, math.inf)
        fields = (self._id, dumps.answers(), recorder.thread, self._beats, recorder.steps, moves)
        timing = (pulse.ACTIVITIES.index(activity), recorder.step_end, self._patience, limit)
        dumps.write_pulse(self._fd, pulse.LAYOUT.pack(*fields, *timing, *self._loop))

    def _run(self) -> None:
        try:
            theirs = signal.valid_signals() - {pulse.dump_signal()}
            signal.pthread_sigmask(signal.SIG_SETMASK, theirs)
            last = time.monotonic()
            while not self._closing.is_set():
                now = time.monotonic()
                self._tick(now, min(now - last, 5 * TICK_SECONDS))  # a suspension is no wait
                last = now
                self._closing.wait(TICK_SECONDS)
            self._follow_steps()
        except Exception as error:
            guard.fail(PART, error)
        finally:
            self._id, self._limits = 0, {}
            self._publish()

    def _tick(self, now: float, elapsed: float) -> None:
        self._beats += 1
        self._read_limits()
        self._idle = 0.0 if self._follow_steps() else self._idle + elapsed
        if self._idle >= self._patience / 3:
            steps = self._recorder.steps
            stack = stacks.of_thread(self._recorder.thread)
            is_over = self._loop.is_left((code.co_filename, line) for code, line in stack)
            self._left_at = steps if is_over or not stack else -1
            self._wait.sample(stack)
        self._publish()
        self._wait.doing(self._activity, now, self._patience)
        if self._idle >= self._patience:
            self._wait.tell(now, self._limits.get(self._activity, math.inf))

    def _read_limits(self) -> None:
        """A `track` that joins the recording can bring them."""
        if (limits := self._recorder.settings.hang_limits()) != self._limits:
            self._limits = limits
            self._recorder.journal.event(Limits(time.monotonic(), limits))

    def _follow_steps(self) -> bool:
        lengths = self._lengths
        if moved := lengths.follow(self._recorder.steps, self._recorder.step_end):
            self._wait.end(lengths.step_end)
            self._wait = _Wait(self._recorder, self._wait.written)
        overdue = stall_events.overdue_after(lengths.usual())
        if lengths.steps and not lengths.recent:  # nothing says yet how long a step is
            overdue = max(overdue, stall_events.OVERDUE_FACTOR * self._recorder.first_step_seconds)
        self._patience = min(overdue, self._limits.get("step", math.inf) / 2)
        return moved


def _is_news(old: _Said, new: _Said) -> bool:
    """A first stack, or a change between waiting and a slow activity."""
    waiting = {old[0], new[0]} & {"step", "shutdown"}
    return bool(new[1] and not old[1]) or (old[0] != new[0] and bool(waiting))


class _Wait:
    """From the end of one step until the end of the next."""

    def __init__(self, recorder: Recorder, written: stacks.Frames = ()) -> None:
        self._recorder, self.written = recorder, written
        self._steps, self._since = recorder.steps, recorder.step_end
        self._activity, self._excused_at = "step", -math.inf
        self._stacks: deque[stacks.Frames] = deque(maxlen=SAMPLES)
        self._told: _Said | None = None
        self._told_at = self._first_told_at = 0.0

    def sample(self, stack: stacks.Frames) -> None:
        self._stacks.append(stack)

    def doing(self, activity: str, now: float, patience: float) -> None:
        """After a save or the like, the step has its whole time again."""
        if activity != "step":
            if activity != self._activity:
                self._activity, self._since = activity, now
            self._excused_at = now
        elif self._activity != "step" and now - self._excused_at >= patience:
            self._activity, self._since = "step", self._excused_at

    def tell(self, now: float, limit: float) -> None:
        stack, same = Counter(self._stacks).most_common(1)[0]
        moving = stall_events.is_moving(same, len(self._stacks))
        if not pulse.is_worth_a_stack(self._activity, now - self._since, limit):
            stack, moving = (), False
        said = self._activity, stack, moving
        is_soon = now - self._told_at < (now - self._first_told_at) / 3
        if self._told is None:
            self._first_told_at = now
        elif said == self._told:
            return
        elif is_soon and not _is_news(self._told, said):
            return  # ever more rarely, however long it lasts
        self._told, self._told_at = said, now
        event = Standing(now, self._steps, self._since, self._activity, [], moving=moving)
        if stack:  # a rank may wait at the same place for every eval of a long run
            event.again = stack == self.written
            event.frames, self.written = [] if event.again else stacks.lines(stack), stack
        self._recorder.journal.event(event)

    def end(self, at: float) -> None:
        if self._told is not None:
            self._recorder.journal.event(Going(max(at, self._told_at)))
