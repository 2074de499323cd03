"""How hooks wrap other libraries' functions."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from ettprobe.hooks import torch_private
from ettprobe.hooks.like_importlib_bootstrap import wrap
from ettprobe.record.guard import guarded
from ettprobe.record.recorder import Recorder, Span

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def around(
    owner: Any,
    name: str,
    part: str,
    before: Callable[[Recorder, Arguments, Keywords], Any],
    after: Callable[[Recorder, Any, Any, BaseException | None], None] | None = None,
    *,
    outermost: bool = False,
    events: tuple[str, ...] = (),
) -> None:
    """Calls `before(recorder, args, kwargs)` ahead of each call of `owner.name`.

    Unless that returns None, `after(recorder, token, result, error)` follows with what it
    returned. Both are guarded as `part`. With `outermost`, a method that recurses through a model's
    modules is hooked only at the top. With `events`, a call whose second argument names any other
    is spared the hook.
    """
    original = inspect.getattr_static(owner, name)
    rebind = type(original) if isinstance(original, (classmethod, staticmethod)) else None
    function = original.__func__ if rebind else original
    enter = guarded(part)(before)
    leave = guarded(part)(after) if after else None

    call_hooked = wrap(function, enter, leave, outermost, events)
    # `inspect.getfullargspec` follows no `__wrapped__`. Annotations may fail to evaluate.
    with contextlib.suppress(NameError, ValueError):
        call_hooked.__signature__ = inspect.signature(function)
    hide(call_hooked.__code__, and_callees=False)
    setattr(owner, name, rebind(call_hooked) if rebind else call_hooked)
    if inspect.ismodule(owner):
        _rebind_aliases(name, original, call_hooked)


def timed(
    owner: Any, name: str, part: str, span_name: str, when: Callable[[], bool] = lambda: True
) -> None:
    """Charges calls of `owner.name` before training begins to a category or an init stage."""

    def before(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Span | None:
        if recorder.trained or recorder.compiling or not recorder.on_training_thread():
            return None
        if recorder.waits.span is not None or not when():
            return None
        recorder.evals.set_up()
        return recorder.begin(span_name)

    def after(recorder: Recorder, span: Span, result: Any, error: BaseException | None) -> None:
        recorder.end(span)
        recorder.delay_first_step()

    around(owner, name, part, before, after)


def called_by_torch() -> bool:
    """In a `before`: whether torch itself made the call, for ends of its own."""
    return bool(caller().f_globals.get("__name__", "").startswith("torch."))


def caller() -> FrameType:
    """In a `before` or an `after`: the frame that made the call."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ettprobe."):
        frame = frame.f_back
    return frame


def argument(args: Arguments, kwargs: Keywords, position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


@functools.cache
def hide(code: CodeType, *, and_callees: bool) -> None:
    """Keeps Dynamo from compiling a frame of ours that runs inside a compiled function."""
    if "torch._C" in sys.modules:
        torch_private.skip_frames(code, and_callees=and_callees)


def _rebind_aliases(name: str, original: Any, wrapper: Any) -> None:
    """Catches each `from torch import save` that ran before the hook did, renamed or not."""
    for module_name, module in list(sys.modules.items()):
        is_torch = module_name.startswith(("torch.", "sympy.")) or module_name == "torch"
        if not is_torch and type(module) is not type(sys):
            continue  # a lazy module may import on any access
        names = getattr(module, "__dict__", {})
        # torch and its sympy have most of the names in a process, and rename none of these.
        if is_torch:
            if names.get(name) is original:
                names[name] = wrapper
        elif id(original) in map(id, list(names.values())):
            names.update({alias: wrapper for alias, one in list(names.items()) if one is original})
