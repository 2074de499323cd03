"""What the hooks on all frameworks share: their steps, validation, checkpoints and resumes."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ettprobe.hooks import checkpoint, patch
from ettprobe.hooks.patch import Arguments, Keywords
from ettprobe.journal.events import Resumed
from ettprobe.record.recorder import Recorder


class Outcome(NamedTuple):
    result: Any
    ok: bool


# Runs up to its `yield` before the hooked call, and from there after it. If the hook has been
# turned off meanwhile, Python closes the generator, so a `finally` always runs.
Bracket = Generator[None, Outcome, None]
Hook = Callable[[Recorder, Arguments, Keywords], Bracket]


class _Loop:
    def __init__(self, recorder: Recorder) -> None:
        self.validating = False
        self.counts: dict[str, float] = {}  # of a step that may yet fail, and be tried again


@dataclass(frozen=True)
class Framework:
    part: str  # in the coverage, and in the warning when a hook does not fit
    name: str

    def before(
        self,
        owner: Any,
        method: str,
        hook: Callable[[Recorder, Arguments, Keywords], None],
        events: tuple[str, ...] = (),
    ) -> None:
        patch.around(owner, method, self.part, self._releasing(hook), events=events)

    def around(self, owner: Any, method: str, hook: Hook) -> None:
        def enter(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket | None:
            bracket = hook(recorder, args, kwargs)
            return bracket if next(bracket, True) is None else None

        patch.around(owner, method, self.part, self._releasing(enter), self._releasing(_leave))

    def _releasing(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """A hook that breaks hands the steps back to detection."""

        def call_hook(recorder: Recorder, *arguments: Any) -> Any:
            try:
                return hook(recorder, *arguments)
            except Exception:
                self.release(recorder)
                raise

        return call_hook

    def drive(self, recorder: Recorder) -> None:
        """From now on only `step_ended` ends a step."""
        recorder.driver = self.name

    def drives(self, recorder: Recorder) -> bool:
        return recorder.driver == self.name

    def release(self, recorder: Recorder) -> None:
        if self.drives(recorder):
            recorder.driver = None

    def training_begins(self, recorder: Recorder, step: int | None, loaded: bool) -> None:
        """The framework's loop starts at its own `step`, with a state that it `loaded` or not."""
        # After steps, a start from 0 is another trial, not a rollback.
        if step is not None and (not recorder.steps or (loaded and step)):
            recorder.journal.event(Resumed(time.monotonic(), recorder.steps, step, self.name))
        recorder.part(_Loop).counts.clear()
        recorder.evals.cancel()  # a pretrained model comes in eval mode
        recorder.start_step()

    def step_ended(self, recorder: Recorder) -> None:
        if self.drives(recorder):
            self._hand_over_counts(recorder)
            recorder.detected_step(self.name)

    def count(self, recorder: Recorder, name: str, amount: float) -> None:
        if amount:
            counts = recorder.part(_Loop).counts
            counts[name] = counts.get(name, 0) + amount
            if recorder.declared or not self.drives(recorder):
                self._hand_over_counts(recorder)

    def _hand_over_counts(self, recorder: Recorder) -> None:
        counts = recorder.part(_Loop).counts
        for name, amount in counts.items():
            recorder.seen(name, self.name)
            recorder.counts.infer(name, amount)
        counts.clear()

    def validation(self, recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
        """A whole pass, so it ends whether or not the model goes back to training mode."""
        loop = recorder.part(_Loop)
        if loop.validating or not recorder.on_training_thread():
            return
        recorder.evals.cancel()
        loop.validating = True
        try:
            yield from self.eval_span(recorder)
        finally:
            loop.validating = False
            recorder.evals.cancel()

    def eval_span(self, recorder: Recorder) -> Bracket:
        recorder.seen("eval", self.name)
        span, work = recorder.begin("eval"), recorder.mark_work()
        try:
            yield
        finally:
            recorder.end(span)
            recorder.rewind_work(work)
            recorder.delay_first_step()

    def saving(self, recorder: Recorder, writes: bool) -> Bracket:
        """One checkpoint, of however many files.

        Only the rank that `writes` its last file can tell when it is whole.
        """
        call = _begin(recorder, checkpoint.SAVE)
        if call is None:
            return
        number = recorder.saves.begin(self.name) if writes else None
        try:
            outcome = yield
        finally:
            checkpoint.end(recorder, call)
        if number is None:
            return
        if outcome.ok and call.future is not None:
            recorder.saves.finish_with(number, call.future, _identity)
        else:
            identity = checkpoint.identity(call) if outcome.ok else None
            recorder.saves.finish(number, outcome.ok, identity)

    def loading(self, recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
        """Reads a checkpoint's weights, which tell its identity."""
        return self._restoring(recorder, identifies=True)

    def restoring(self, recorder: Recorder, args: Arguments, kwargs: Keywords) -> Bracket:
        """Any other part of a load."""
        return self._restoring(recorder, identifies=False)

    def _restoring(self, recorder: Recorder, identifies: bool) -> Bracket:
        call = _begin(recorder, checkpoint.LOAD)
        if call is None:
            return
        try:
            outcome = yield
        finally:
            checkpoint.end(recorder, call)
        if outcome.ok and identifies:
            checkpoint.loaded(recorder, self.name, checkpoint.identity(call))


def _leave(recorder: Recorder, bracket: Bracket, result: Any, error: BaseException | None) -> None:
    try:
        bracket.send(Outcome(result, error is None))
    except StopIteration:
        return


def _identity(written: Any) -> str | None:
    return written if isinstance(written, str) else None


def _begin(recorder: Recorder, category: str) -> checkpoint.Call | None:
    if recorder.part(_Loop).validating and recorder.on_training_thread():
        recorder.evals.cancel()  # detection has found the pass that is known already
    return checkpoint.begin(recorder, category, with_gathering=False)
