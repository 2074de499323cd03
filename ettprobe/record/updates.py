"""Finds the steps of a trainer that marks none: a step is an update of the lead optimizer."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ettprobe.journal.events import NewModel, Restored
from ettprobe.record.parameters import Trained, has_gradients, holds_parameters

if TYPE_CHECKING:
    from ettprobe.record.recorder import Recorder

# Updates by another optimizer, with none by the lead, before it takes over. They all count.
PATIENCE = 8
# Meta-learning can train a new copy in every step.
MAX_NEW_MODEL_EVENTS = 100


class _Known:
    """One optimizer."""

    def __init__(self, ref: Callable[[], Any], built_at: int) -> None:
        self.ref = ref
        self.built_at = built_at  # in steps
        self.new_model = False  # it was built mid-training, over parameters never trained
        self.updated = False
        self.early: float | None = None  # when it updated before any backward
        self.displaced = False  # it led, until a new optimizer was built
        self.waiting: list[float] = []  # its updates since the last step
        self.usual = 0  # the most that it has made between two steps


def _nothing() -> None:
    return None


class Updates:
    def __init__(self, recorder: Recorder) -> None:
        self.any_optimizer = False
        self.in_capture = False  # the CUDA graph being captured holds a step
        self.ignoring = 0  # inside calls that step an optimizer only to give it a state
        self.happened = False  # any optimizer has updated since this was last cleared
        self.preparing = -1  # the count of backwards when a new model was built
        self.prepared = 0.0  # when its set-up last showed
        self.trained = Trained()
        self.lead_ref: Callable[[], Any] = _nothing
        self._recorder = recorder
        self._source = ""
        self._known: dict[int, _Known] = {}
        self._waiting: list[_Known] = []
        self._newcomers_lead = True
        self._new_models = 0
        self._blind = False  # no backward can be seen, so each step stands for one
        self._inside_backward = False
        self._counted_backward = -1  # the latest one that stood for a step
        self._rollback: Restored | None = None
        self._restored: int | None = -1

    @property
    def lead(self) -> Any:
        return self.lead_ref()

    def optimizers(self) -> list[Any]:
        alive = (known.ref() for known in list(self._known.values()))
        return [optimizer for optimizer in alive if optimizer is not None]

    def optimizer_built(self, optimizer: Any = None) -> None:
        self.any_optimizer = True
        if optimizer is None:
            return
        recorder = self._recorder
        known = self._know(optimizer)
        known.built_at = recorder.steps
        if recorder.steps and self._newcomers_lead and holds_parameters(optimizer):
            known.new_model = self.trained.is_other_model(optimizer, self.lead)
        if known.new_model:
            recorder.evals.next_model()
            self.preparing, self.prepared = recorder.backwards, recorder.clock()

    def updated(self, optimizer: Any, in_backward: Callable[[], bool] = bool) -> None:
        if optimizer is self.lead_ref():
            self.lead_updated()
            return
        self.happened = True
        if self.ignoring:
            return
        self.any_optimizer = True
        if in_backward():  # asked only now, to keep the lead's path short
            self.updated_in_backward()
        elif self._recorder.trained:
            self._other_updated(optimizer)
        elif has_gradients(optimizer):
            self._updated_with_no_backward(self._know(optimizer))

    def lead_updated(self) -> None:
        """Or a backward has ended that stands in for it."""
        self.happened = True
        if self.ignoring:
            return
        recorder = self._recorder
        if self._blind:
            recorder.backward()
        if self._waiting:
            self._end_waiting()
        if self._rollback is not None:
            recorder.journal.event(self._rollback)
            self._rollback = None
        if recorder.capturing:
            self.in_capture = True
        else:
            recorder.detected_step(self._source)

    def updated_in_backward(self) -> None:
        self.any_optimizer = self._inside_backward = True

    def backward_ended(self) -> None:
        """A backward is a step only where no optimizer updates after it."""
        inside, self._inside_backward = self._inside_backward, False
        if self.lead_ref() is None and (inside or not self.any_optimizer):
            self._counted_backward = self._recorder.backwards
            self._source = "optimizer in backward" if inside else "backward"
            self.lead_updated()

    def restored(self, optimizer: Any, read_step: Callable[[], int | None]) -> None:
        """An optimizer is given a state. Mid-training, only a checkpoint's can be a rollback."""
        recorder = self._recorder
        if not recorder.steps:
            if (step := read_step()) != self._restored:
                self._restored = step
                recorder.journal.event(Restored(time.monotonic(), 0, step))
        elif optimizer is self.lead and recorder.saves.loaded_at == recorder.steps:
            self._rollback = Restored(time.monotonic(), recorder.steps, read_step())

    def settle(self) -> None:
        """Before a save or the end: counts the updates of one that has run alone for a while."""
        for known in self._waiting:
            if len(known.waiting) > max(2 * known.usual, 1) and self._recorder.steps > 1:
                self._take_over(known)
                return

    def _updated_with_no_backward(self, known: _Known) -> None:
        """Once may be only to give it a state. Twice, the gradients come from compiled code."""
        if known.early is None:
            known.early = self._recorder.clock()
            return
        self._blind = True
        self._recorder.backward()
        known.waiting = [known.early, self._recorder.clock()]
        self._take_over(known)

    def _other_updated(self, optimizer: Any) -> None:
        recorder, known = self._recorder, self._know(optimizer)
        debut, known.updated = not known.updated, True
        if not holds_parameters(optimizer) and any(map(holds_parameters, self.optimizers())):
            return  # it tunes an input or a temperature, beside the optimizer of the model
        newcomer = debut and self._newcomers_lead and known.built_at == recorder.steps > 0
        if known.displaced:  # so what displaced it was an inner loop's
            self._newcomers_lead = known.displaced = False
        elif newcomer and self.lead is not None:
            self._know(self.lead).displaced = True
        elif self.lead is not None:
            self._wait(known)
            return
        self._elect(known)
        if self._counted_backward != recorder.backwards:
            self.lead_updated()

    def _wait(self, known: _Known) -> None:
        if self._recorder.capturing:
            return
        if not known.waiting:
            self._waiting.append(known)
        known.waiting.append(self._recorder.clock())
        if len(known.waiting) > PATIENCE:
            self._take_over(known)
        del self._waiting[:-PATIENCE]

    def _take_over(self, known: _Known) -> None:
        ends, known.waiting = known.waiting, []
        if known.ref() is not None:
            self._elect(known)
            self._end_waiting()
            for end in ends:
                self._recorder.detected_step(self._source, end)

    def _elect(self, known: _Known) -> None:
        recorder, optimizer = self._recorder, known.ref()
        self.lead_ref, self._rollback = known.ref, None
        self._source = f"optimizer ({type(optimizer).__name__})"
        self.trained.add(optimizer)
        if known.new_model:
            known.new_model = False
            self._new_models += 1
            if self._new_models <= MAX_NEW_MODEL_EVENTS:
                recorder.journal.event(NewModel(time.monotonic(), recorder.steps))
            if known.built_at == recorder.steps:
                recorder.next_model_began(self.prepared)

    def _end_waiting(self) -> None:
        for known in self._waiting:
            known.usual = max(known.usual, len(known.waiting))
            known.waiting.clear()
        self._waiting.clear()

    def _know(self, optimizer: Any) -> _Known:
        """By id, since a subclass may not hash."""
        key, everyone = id(optimizer), self._known
        if key not in everyone:
            everyone[key] = _Known(weakref.ref(optimizer, lambda _: everyone.pop(key, None)), 0)
        return everyone[key]
