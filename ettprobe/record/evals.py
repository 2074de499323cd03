"""Finds validation in a trainer that marks none.

It opens at `train(False)`, or at a loader whose batches have led to no backward. It closes at
`train(True)`, the training loader, a save, a load or the end. A backward shows that it was none.
"""

from __future__ import annotations

import time
import weakref
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from ettprobe.record.recorder import Recorder, Span

# A shorter span without a batch is only a layer or a copy being frozen: before the first step, and
# after it.
MIN_FIRST_SECONDS, MIN_SECONDS = 0.1, 0.001
# Batches from the training loader with less work between them were only fetched ahead.
MIN_WORK_SECONDS = 0.01
# A span in this many steps in a row, such as a reference model's, belongs to the steps.
RECURRING = 3
MAX_DRAWS = 8


class Source:
    """One loader."""

    __slots__ = ("__weakref__", "trains")

    def __init__(self) -> None:
        self.trains = False


class _Draws(msgspec.Struct):
    """One pass, or a part of one, over a source."""

    source: Source
    began: float
    batches: int = 0
    exhausted: float | None = None
    drawn: float = 0.0  # when the latest batch came, on the host
    work: float = 0.0  # between its batches
    first_work: float = 0.0

    def end(self) -> float | None:
        """A prefetcher takes two batches at once, and runs dry before the last is used."""
        if self.exhausted is None or self.batches < 2:
            return self.exhausted
        each = self.work / (self.batches - 1)
        return self.exhausted + (each if self.first_work < each / 4 else 0.0)


class _Candidate(msgspec.Struct):
    start: float
    work: Any
    span: Span | None = None  # none until it is likely: a kill leaves an open span in the journal
    switched: bool = False  # a module was put in eval mode
    module: Any = None  # a weak reference to that module
    draws: list[_Draws] = msgspec.field(default_factory=list)

    def batches(self) -> int:
        """Those that can be validation."""
        return sum(
            draws.batches
            for draws in self.draws
            if not draws.source.trains or (draws.batches > 1 and draws.work >= MIN_WORK_SECONDS)
        )


class Evals:
    def __init__(self, recorder: Recorder) -> None:
        self.open: _Candidate | None = None
        self._recorder = recorder
        self._knows_training_source = False
        self._last_small, self._streak = -2, 0  # spans of one batch at most

    def switched(self, training: bool, module: Any = None) -> None:
        candidate = self.open
        if training:
            if candidate is None or not candidate.switched:
                return
            if not self._recorder.steps and _stays_frozen(candidate, module):
                self.cancel()
            self.close()
        elif not self._recorder.declarations.claims_time():
            if candidate is not None and not candidate.switched and not self._recorder.steps:
                self.cancel()  # a look at the data
            candidate = self._candidate()
            if not candidate.switched:
                candidate.switched = True
                candidate.module = None if module is None else weakref.ref(module)
                self._show(candidate)

    def touched(self, source: Source, starts: bool = False) -> None:
        """A loader is about to start, or to give a batch."""
        recorder = self._recorder
        if self.open is None:
            if source.trains or recorder.depth or recorder.declarations.claims_time():
                return
        elif source.trains and not self._stays_open(self.open, source):
            return
        draws = self._candidate().draws
        if not draws or draws[-1].source is not source or (starts and draws[-1].batches):
            del draws[MAX_DRAWS:]
            draws.append(_Draws(source, recorder.clock()))
        elif (last := draws[-1]).batches:
            last.work += time.monotonic() - last.drawn
            last.first_work = last.work if last.batches == 1 else last.first_work

    def drew(self, source: Source, exhausted: bool) -> None:
        candidate = self.open
        if candidate is not None and candidate.draws and candidate.draws[-1].source is source:
            draws = candidate.draws[-1]
            draws.batches += not exhausted
            draws.exhausted = self._recorder.clock() if exhausted else None
            draws.drawn = time.monotonic()
            if draws.batches > 1 and self._recorder.steps:
                self._show(candidate)

    def pass_ended(self) -> None:
        """The loader's last batch has been used."""
        if self.open is not None and self.open.draws:
            draws = self.open.draws[-1]
            draws.exhausted, draws.work = self._recorder.clock(), 0.0

    def close(self, at: float | None = None) -> None:
        """It ended now, or at an earlier reading of the clock."""
        self._close(at, only_eval_ran=True)

    def cancel(self) -> None:
        candidate, self.open = self.open, None
        if candidate is not None and candidate.span is not None:
            self._recorder.cancel(candidate.span)

    def set_up(self) -> None:
        """The trainer builds something, so it had only loaded a model or looked at the data."""
        candidate = self.open
        if candidate is None or self._recorder.trained:
            return
        if not candidate.switched or not candidate.batches():
            self.cancel()

    def next_model(self) -> None:
        """A sweep builds its next trial."""
        candidate, updates = self.open, self._recorder.updates
        if candidate is None:
            return
        module = candidate.module and candidate.module()
        if candidate.draws or module is None:
            self.finish()
        elif updates.trained.includes(module.parameters(), updates.lead):
            self.close()
        else:
            self.cancel()  # pretrained weights come in eval mode

    def step_begins(self) -> None:
        if self.open is not None and self.open.switched and not self.open.draws:
            self.close()
        else:
            self.backward()

    def backward(self) -> None:
        candidate = self.open
        if candidate is None:
            return
        draws = candidate.draws
        passes = [i for i in range(len(draws)) if self._is_pass(candidate, i)]
        rest = draws[passes[-1] + 1 :] if passes else draws
        if passes:
            # The model never went back to training mode in a way that can be seen.
            end = rest[0].began if rest else draws[-1].exhausted
            self._close(end, only_eval_ran=False)
        else:
            self.cancel()
        for draw in rest:
            draw.source.trains = self._knows_training_source = True

    def finish(self) -> None:
        """At the end, what follows the last batch is shutdown."""
        if self.open is not None:
            end = self.open.draws[-1].end() if self.open.draws else None
            self.close(None if end is None else min(end, self._recorder.clock()))

    def _close(self, at: float | None, only_eval_ran: bool) -> None:
        candidate, recorder = self.open, self._recorder
        if candidate is None:
            return
        # A backward has vouched for a pass.
        if only_eval_ran and not self._is_eval(candidate, at):
            self.cancel()
            return
        self.open = None
        recorder.end(self._show(candidate), at)
        recorder.seen(
            "eval", "model.eval()" if candidate.switched else "a loader that never trains"
        )
        if only_eval_ran:
            recorder.rewind_work(candidate.work)
            recorder.delay_first_step()

    def _stays_open(self, candidate: _Candidate, source: Source) -> bool:
        """The training loader ends a span. If the model stays in eval mode, another may begin."""
        module = candidate.module and candidate.module()
        if module is None or module.training:
            self.close()
            return False
        if not candidate.draws or not candidate.draws[-1].source.trains:
            self.close()
            self.switched(False, module)
        return self.open is not None

    def _is_pass(self, candidate: _Candidate, index: int) -> bool:
        """Whether these draws were validation, though a backward came before anything closed it."""
        draws, later = candidate.draws[index], candidate.draws[index + 1 :]
        if draws.batches < 2:
            return False
        if draws.source.trains:
            return bool(later) and draws.work >= MIN_WORK_SECONDS
        if later and later[-1].source is not draws.source:
            return candidate.switched or draws.exhausted is not None
        if candidate.switched and self._knows_training_source:
            return draws.exhausted is not None or draws.work >= MIN_WORK_SECONDS
        plausible = candidate.switched or self._recorder.steps > 0
        return plausible and draws.exhausted is not None and not later

    def _is_eval(self, candidate: _Candidate, at: float | None) -> bool:
        recorder, batches = self._recorder, candidate.batches()
        if not recorder.steps and not candidate.switched:
            return False  # a look at the data
        if not batches:
            seconds = (at or time.monotonic()) - candidate.start
            if candidate.draws or not candidate.switched:
                return False
            if seconds < (MIN_SECONDS if recorder.steps else MIN_FIRST_SECONDS):
                return False
        if batches > 1 or any(draws.exhausted for draws in candidate.draws) or not self._recurs():
            return True
        for draws in candidate.draws:
            draws.source.trains = True
        return False

    def _recurs(self) -> bool:
        steps = self._recorder.steps
        if steps != self._last_small:
            self._streak = self._streak + 1 if steps == self._last_small + 1 else 1
            self._last_small = steps
        return self._streak >= RECURRING

    def _candidate(self) -> _Candidate:
        if self.open is None:
            self.open = _Candidate(self._recorder.clock(), self._recorder.mark_work())
        return self.open

    def _show(self, candidate: _Candidate) -> Span:
        if candidate.span is None:
            candidate.span = self._recorder.begin("eval", candidate.start)
        return candidate.span


def _stays_frozen(candidate: _Candidate, trained: Any) -> bool:
    """Whether the module in eval mode is a teacher or an averaged copy, as `trained` starts."""
    frozen = candidate.module and candidate.module()
    if frozen is None or trained is None or candidate.batches() > 1:
        return False
    pairs = (frozen, trained), (trained, frozen)
    return not any(inner is part for inner, outer in pairs for part in outer.modules())
