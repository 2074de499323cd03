"""The failure policy: a broken part turns itself off, warns once and shows in the coverage."""

from __future__ import annotations

import contextlib
import functools
import os
import time

from ettprobe.record import current

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Concatenate, ParamSpec, TypeVar

    from ettprobe.record.recorder import Recorder

    P = ParamSpec("P")
    T = TypeVar("T")

broken: dict[str, str] = {}
_said: set[str] = set()


def say(message: str) -> None:
    """One line on stderr, once. Not `warnings`, whose filters can raise into the trainer."""
    if message not in _said and len(_said) < 100:
        _said.add(message)
        with contextlib.suppress(OSError):
            os.write(2, f"ettprobe: {message}\n".encode(errors="replace"))


def pass_on_signal(error: Exception) -> None:
    """A signal's handler runs inside whatever code is running. What it raises is the trainer's.

    Python gives a handler the frame that it interrupts, which tells it from any other callee.
    """
    import itertools
    import traceback  # late: it would double `import ettprobe`

    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for interrupted, frame in itertools.pairwise(frames):
        if not str(frame.f_globals.get("__name__")).startswith("ettprobe."):
            for value in frame.f_locals.values():
                if any(one is interrupted for one in (value if type(value) is tuple else [value])):
                    raise error


def fail(part: str, error: Exception) -> None:
    from ettprobe import settings
    from ettprobe.journal.events import Broken
    from ettprobe.journal.text import clean

    pass_on_signal(error)
    if settings.strict():
        raise error
    if part in broken:
        return
    broken[part] = clean(f"{type(error).__name__}: {error}", 300).partition("\n")[0]
    say(f"{part} tracking is off, and training goes on ({broken[part]})")
    if current.recorder is not None:
        current.recorder.journal.event(Broken(time.monotonic(), part, broken[part]))


def guarded(
    part: str,
) -> Callable[[Callable[Concatenate[Recorder, P], T]], Callable[P, T | None]]:
    """Makes a function safe to call from the trainer, and passes it the recorder.

    It does nothing outside a recording, in code that Dynamo traces, or once `part` is broken.
    Dynamo compiles nothing beneath it, so it must not call the user's code.
    """

    def decorate(function: Callable[Concatenate[Recorder, P], T]) -> Callable[P, T | None]:
        @functools.wraps(function)
        def call_guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            if current.tracing():
                return None
            recorder = current.recorder
            if recorder is None or part in broken:
                return None
            try:
                return function(recorder, *args, **kwargs)
            except BaseException as error:
                recorder.drop_hook_spans()
                if not isinstance(error, Exception):
                    raise
                fail(part, error)
                return None

        return call_guarded

    return decorate
