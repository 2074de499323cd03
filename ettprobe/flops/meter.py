"""Adds up a step's FLOPs: those of its compiled graphs and those of its eager ops."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple

from ettprobe.flops import kernels, model_size, torch_private
from ettprobe.flops.eager import Eager, Result, Step, nodes_made
from ettprobe.flops.revisions import Revisions, Written
from ettprobe.flops.work import UNCOUNTED, Work
from ettprobe.journal import rows
from ettprobe.journal.events import Model, Uncounted
from ettprobe.journal.text import clean
from ettprobe.record import guard

if TYPE_CHECKING:
    from ettprobe.record.recorder import Recorder

MAX_GRAPHS = 1024  # in one step's tally
MAX_UNCOUNTED = 100
SETUP_CALLS = 200_000  # a process with no backward after this many may never train

active: FlopMeter | None = None

_backward_id = torch_private.backward_id()


def fail(error: Exception) -> None:
    if active is not None:
        active.fail(error)
    else:
        guard.fail("flops", error)


def recount() -> None:
    """The model may be another one, with the same outline."""
    if active is not None:
        active.recount()


def _after_fork() -> None:
    """A loader's worker counts nothing. A child that may become a rank has a meter of its own."""
    if active is not None and active.pid != os.getpid():
        active.close()


os.register_at_fork(after_in_child=_after_fork)


class _Mark(NamedTuple):
    step: Step
    eager: Work
    graphs: dict[Work, int]
    entries: int
    nodes: int


class FlopMeter:
    def __init__(self, recorder: Recorder) -> None:
        global active
        if active is not None:
            active.close()
        self.pid = os.getpid()
        self._recorder = recorder
        self._eager = Eager()
        self._step = Step()
        self._set_aside: Step | None = None
        self._capture: Work | None = None
        self.busy = True
        self.due = 0  # the step after this many is counted, or ends a doze
        self._next_counted = 0
        self._setup_calls = 0
        self._last: Mapping[str, float] = {}
        self._last_step: tuple[Result, dict[Work, int]] | None = None
        self._revisions = Revisions(recorder.counts)
        self._reported: set[str] = set()
        self._sized = False
        active = kernels.listener = self

    def start(self) -> None:
        try:
            self._start()
        except Exception as error:
            self.fail(error)

    def finish(self) -> Mapping[str, float]:
        try:
            self._finish()
        except Exception as error:
            self.fail(error)
        return self._last

    def mark(self) -> Any:
        step = self._step
        return _Mark(step, Work(step.eager), step.graphs.copy(), len(step.outline), nodes_made())

    def rewind(self, mark: _Mark) -> None:
        try:
            self._rewind(mark)
        except Exception as error:
            self.fail(error)

    def _rewind(self, mark: _Mark) -> None:
        step = self._step
        if mark.step is step:
            step.eager, step.graphs = Work(mark.eager), mark.graphs.copy()
            del step.outline[mark.entries :]
            step.nodes += nodes_made() - mark.nodes
            if not step.outline:
                self._eager.rewound()
        else:  # it began after the mark
            self._step, self._set_aside = Step(), None

    def close(self) -> None:
        global active
        self.busy, self.due = False, 0
        self._follow_backwards(False)
        if active is self:
            active = None
            kernels.stop()

    def fail(self, error: Exception) -> None:
        guard.pass_on_signal(error)
        self.close()
        self._recorder.meter, self._last = None, {}
        guard.fail("flops", error)

    def owns_thread(self) -> bool:
        """Until the first backward shows which thread trains, any that builds a graph may."""
        recorder = self._recorder
        if get_ident() == recorder.thread or _backward_id() != -1:
            return True
        return not recorder.trained and nodes_made() > 0

    def saw(self, overload: str, result: Any) -> Work | None:
        if self._capture is not None:
            return self._capture
        if not self._recorder.trained:
            self._setup_calls += 1
            if self._setup_calls == SETUP_CALLS:
                self._eager.outlining = False
                self._eager.rest()
        return self._eager.saw(self._step, overload, result)

    def add(self, work: Work) -> None:
        """A compiled or captured graph has run."""
        if self._capture is not None:
            self._capture.merge(work)
            return
        self.busy = True
        graphs = self._step.graphs
        graphs[work] = graphs.get(work, 0) + 1
        if len(graphs) > MAX_GRAPHS:
            self._step.graphs = {_total(graphs): 1}

    def recount(self) -> None:
        if self._recorder.steps and self._capture is None and self.owns_thread():
            self._eager.schedule.surprised()
            self.busy = True
            if self._eager.schedule.learning and self._eager.outlining and not self._step.outline:
                self._eager.count()

    def begin_capture(self) -> Work:
        """Until `end_capture`, work goes to what this returns."""
        if self._capture is None:
            kernels.borrow_all()
        self._capture = Work()
        return self._capture

    def end_capture(self) -> None:
        if self._capture is not None:
            self._capture = None
            kernels.give_back()

    def report(self, work: Work) -> None:
        for name in work:
            new = name.startswith(UNCOUNTED) and name not in self._reported
            if new and len(self._reported) < MAX_UNCOUNTED:
                self._reported.add(name)
                op = clean(name.removeprefix(UNCOUNTED), 200)
                self._recorder.journal.event(Uncounted(time.monotonic(), op))

    def _start(self) -> None:
        if active is not self or self._capture is not None:
            return
        if self._recorder.declarations.declares_flops and self._eager.predictor.samples:
            # What was counted stays, since it tells the precision.
            self._last = {name: n for name, n in self._last.items() if name != rows.SLOWED}
            self.close()
            self.due = self._recorder.steps + 1  # to hand it over
            return
        if self._recorder.trained:
            self._set_aside = None
        elif self._step.eager or self._step.graphs:
            self._set_aside = self._step
        self._step = Step()
        steps = self._recorder.steps
        if self.due <= steps and (self._recorder.trained or self._setup_calls < SETUP_CALLS):
            if steps >= self._next_counted:
                self._eager.count()
            else:
                self._eager.wake()
                self.due = self._next_counted
            self._follow_backwards(True)

    def _follow_backwards(self, follow: bool) -> None:
        listeners = self._recorder.on_training
        if follow != (self._backward_begins in listeners):
            (listeners.append if follow else listeners.remove)(self._backward_begins)

    def _backward_begins(self) -> None:
        if self._set_aside is not None:
            # A backward with no forward: the next batch was drawn between the two.
            if not self._step.eager and not self._step.graphs and not self._recorder.declared:
                self._step = self._set_aside
            self._set_aside = None
        self._step.end_micro_batch()

    def _finish(self) -> None:
        if active is not self:
            self.busy = False
            return
        step, eager = self._step, self._eager
        counted, outlined = eager.counting, eager.outlining
        result = eager.counted(step) if counted else eager.predicted(step)
        if counted or self._revisions.steps or self._last_step != (result, step.graphs):
            self._settle(step, result, counted)
        if counted or eager.schedule.learning or outlined != eager.outlining:
            self._plan(counted)
        # Idle steps repeat the latest counts, so they must be those of an unwatched step.
        self.busy = outlined or bool(step.graphs) or self.due <= self._recorder.steps + 1
        if not self.busy:
            self._step = Step()

    def _plan(self, counted: bool) -> None:
        eager, steps = self._eager, self._recorder.steps + 1
        if counted or eager.schedule.learning:
            self._next_counted = steps + eager.schedule.steps_to_next(steps)
        self.due = self._next_counted
        eager.counting = False
        if self.due > steps:
            eager.rest()
        if eager.dozing:
            self.due = min(self.due, steps + eager.schedule.unwatched)
        self._follow_backwards(eager.outlining)

    def _settle(self, step: Step, result: Result, counted: bool) -> None:
        self._last_step = result, step.graphs.copy()
        graphs = _total(step.graphs)
        self.report(graphs)
        if counted:
            self.report(step.eager)
            self._revisions.revise(self._eager.predictor)
        written = Written(self._recorder.steps, result, self._eager.predictor, graphs)
        self._revisions.add(written, learning=self._eager.schedule.learning)
        counts = written.counts()
        if counts != self._last:
            self._last = counts
        if any(name.startswith(rows.COUNTED_FLOPS) for name in counts):
            self._recorder.seen("flops", "counted")
        if not self._sized and self._recorder.steps < 10:
            self._write_size()

    def _write_size(self) -> None:
        if parameters := model_size.parameters(self._recorder):
            self._sized = True
            self._recorder.journal.event(Model(time.monotonic(), parameters))


def _total(graphs: Mapping[Work, int]) -> Work:
    total = Work()
    for work, times in graphs.items():
        total.merge(work, times)
    return total
