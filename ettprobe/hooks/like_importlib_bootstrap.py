"""The wrapper that stands between the trainer and a hooked function, as unseen as it can be.

`warnings` and `logging` pass over the frames of a file with "importlib" and "_bootstrap" in its
name. So a hooked function's warning still names the trainer's line, and is filtered as before.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ettprobe.record import current


def wrap(
    function: Any,
    enter: Callable[..., Any],
    leave: Callable[..., Any] | None,
    outermost: bool,
    events: tuple[str, ...] = (),
) -> Any:
    code = function.__code__ if outermost else None

    # A plain function, not a proxy object: Dynamo traces through it and pickle finds it by name.
    @functools.wraps(function)
    def call_hooked(*args: Any, **kwargs: Any) -> Any:
        if current.tracing():
            return function(*args, **kwargs)
        is_inner = outermost and sys._getframe(1).f_code is code
        is_other_event = events and len(args) > 1 and args[1] not in events
        token = None if is_inner or is_other_event else enter(args, kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            if token is not None and leave is not None:
                leave(token, None, error)
            # From Python 3.11 on, this leaves our frame out of the traceback.
            BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
            raise
        if token is not None and leave is not None:
            leave(token, result, None)
        return result

    return call_hooked
