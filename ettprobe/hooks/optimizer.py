"""Backwards and optimizer updates, from which steps are detected."""

import gc
import sys
from sys import _getframe
from types import CodeType, FrameType
from typing import Any
from weakref import WeakSet

from ettprobe.hooks import device, patch, torch_private
from ettprobe.hooks.patch import Arguments, Keywords
from ettprobe.hooks.torch_private import in_backward
from ettprobe.record import current, guard
from ettprobe.record.guard import guarded
from ettprobe.record.recorder import Recorder

PART = "steps"

# An optimizer may step others, or its parent class, and only the outermost call is an update. The
# stack tells. The lead optimizer is spared that search when called by the code that called it last,
# unless that code has ever made a nested call.
_plain_caller: CodeType | None = None
_nested_callers: WeakSet[CodeType] = WeakSet()


def install(torch: Any) -> None:
    optimizer = sys.modules["torch.optim.optimizer"]
    for hook in (_after_update, _Tripwire.__del__):
        patch.hide(hook.__code__, and_callees=True)
    optimizer.register_optimizer_step_post_hook(_after_update)
    base = optimizer.Optimizer
    patch.around(base, "__init__", PART, lambda recorder, args, kwargs: args[0], _built)
    patch.timed(base, "__init__", PART, "train_module_creation")
    patch.around(base, "load_state_dict", "resumes", _restored)
    patch.around(
        torch.autograd.graph, torch_private.RUN_BACKWARD, PART, _backward_began, _backward_ended
    )


def install_scaler(torch: Any) -> None:
    patch.around(torch.amp.GradScaler, "step", PART, _scaling, _scaled)


def _built(recorder: Recorder, optimizer: Any, result: Any, error: BaseException | None) -> None:
    if error is None:
        recorder.updates.optimizer_built(optimizer)


def _backward_began(recorder: Recorder, args: Arguments, kwargs: Keywords) -> bool | None:
    # The compiler runs backwards on fake tensors, and checkpointing runs one inside another.
    if recorder.compiling or recorder.rehearsing:
        return None
    if recorder.on_backward is not None:  # DDP may wait at the end of an inner one
        recorder.on_backward(args[0])
    if in_backward():
        return None
    if not recorder.backwards:
        device.found(args[0])
        _look_for_optimizers(recorder)
    if type(_traced.updated) is not _Tripwire:
        _compiled_update()  # something else held the tripwire
    recorder.backward()
    # `autograd.grad` fills no `.grad`, so it ends no step.
    return True if recorder.updates.lead is None and kwargs.get("accumulate_grad") else None


def _backward_ended(
    recorder: Recorder, token: bool, result: Any, error: BaseException | None
) -> None:
    if error is None:
        recorder.updates.backward_ended()


def _look_for_optimizers(recorder: Recorder) -> None:
    """One built before the recording began must not leave backwards to pass for steps."""
    if not recorder.updates.any_optimizer and not recorder.declared:
        kinds = [sys.modules["torch.optim"].Optimizer]
        for kind in kinds:
            kinds.extend(kind.__subclasses__())
        # Building one marks its class's `step`, which spares most trainers the search.
        kinds = [kind for kind in kinds if getattr(kind.step, "hooked", False)]
        for holder in gc.get_referrers(*kinds) if kinds else ():
            if type(holder) in kinds:
                recorder.updates.optimizer_built(holder)


def _after_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    """A hot path, so `guarded` is written out."""
    if current.tracing():
        _traced.updated = optimizer
    elif (recorder := current.recorder) is not None and PART not in guard.broken:
        try:
            try:
                caller = _getframe(2).f_code
            except ValueError:  # called from C, at the top of a thread
                caller = _getframe(1).f_code
            updates = recorder.updates
            lead = updates.lead_ref
            if caller is _plain_caller and optimizer is lead():
                updates.lead_updated()
            elif _is_outermost(_getframe(1), caller, optimizer is lead()):
                updates.updated(optimizer, in_backward)
        except Exception as error:
            guard.fail(PART, error)


def _is_outermost(step: FrameType, caller: CodeType, leads: bool) -> bool:
    """`step` is the frame of torch's wrapper, which every optimizer's `step` shares."""
    global _plain_caller
    frame, wrapper = step.f_back, step.f_code
    while frame and frame.f_code is not wrapper:
        frame = frame.f_back
    if frame is not None:
        _nested_callers.add(caller)
    elif leads and caller not in _nested_callers:
        _plain_caller = caller
    return frame is None


class _Tripwire:
    """Compiled code calls no hook, but it replays a write. That frees this, which notices."""

    def __del__(self) -> None:
        if _traced is not None and type(getattr(_traced, "updated", self)) is not type(self):
            _compiled_update()


class _Traced:
    """Traced code writes here and never reads, so Dynamo needs no guard and no graph break."""

    def __init__(self) -> None:
        self.updated: Any = _Tripwire()


_traced = _Traced()


def rearm() -> None:
    """After a compile, which holds on to the tripwire that it saw."""
    if type(_traced.updated) is _Tripwire:
        _traced.updated = _Tripwire()


def _compiled_update() -> None:
    optimizer, _traced.updated = _traced.updated, _Tripwire()
    _updated_in_compiled_code(optimizer)


class _Compiled:
    def __init__(self, recorder: Recorder) -> None:
        self.last = 0, 0  # an optimizer's id, and the count of backwards at its update


@guarded(PART)
def _updated_in_compiled_code(recorder: Recorder, optimizer: Any) -> None:
    compiled, update = recorder.part(_Compiled), (id(optimizer), recorder.backwards)
    if recorder.updates.ignoring:
        return
    if not recorder.backwards:  # they are compiled too
        recorder.backward()
        recorder.backwards = 0
    elif update == compiled.last:  # a subclass's step, after its parent's
        return
    compiled.last = update
    recorder.updates.updated(optimizer)


def _scaling(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Any:
    recorder.updates.happened = False
    return patch.argument(args, kwargs, 1, "optimizer")


def _scaled(recorder: Recorder, optimizer: Any, result: Any, error: BaseException | None) -> None:
    """An update skipped for an overflow is a step, as with a fused optimizer and to the trainer."""
    if error is None and not recorder.updates.happened:
        # The scaler may have been given a wrapper, and the hooks see the optimizer inside it.
        groups = getattr(optimizer, "param_groups", None)
        inner = (one for one in recorder.updates.optimizers() if one.param_groups is groups)
        if hasattr(getattr(type(optimizer), "step", None), "hooked"):
            recorder.updates.updated(optimizer)
        elif (found := next(inner, None)) is not None:
            recorder.updates.updated(found)


def _restored(recorder: Recorder, args: Arguments, kwargs: Keywords) -> None:
    state = patch.argument(args, kwargs, 1, "state_dict")
    recorder.updates.restored(args[0], lambda: _step_of(state))


def _step_of(state_dict: Any) -> int | None:
    """On a GPU this read synchronises, which a load may do and the loop may not."""
    tensor = sys.modules["torch"].Tensor
    states = state_dict.get("state") if isinstance(state_dict, dict) else None
    for state in states.values() if isinstance(states, dict) else ():
        step: Any = state.get("step") if isinstance(state, dict) else None
        if type(step) is tensor and step.numel() == 1 and not step.is_meta:
            step = step.item()
        if isinstance(step, (int, float)) and 0 <= step < 2**53:
            return int(step)
    return None
