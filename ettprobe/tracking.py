"""Starts and stops a recording: `track`, and the start-up hook of `ettprobe run`."""

from __future__ import annotations

from ettprobe.record import current, guard
from ettprobe.record.api import Block

TYPE_CHECKING = False  # `typing` would be half of `import ettprobe`
if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Mapping
    from typing import Any, TypeVar, overload

    F = TypeVar("F", bound=Callable[..., Any])


class _Track(Block):
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._began: list[bool] = []

    def __enter__(self) -> None:
        self._began.append(_begin(self._options))

    def __exit__(self, type: Any, error: BaseException | None, traceback: Any) -> None:
        if self._began.pop():
            from ettprobe.record import session

            session.stop(error, code=0)


def _begin(options: dict[str, Any]) -> bool:
    """Starts a recording, unless there is one to join."""
    from ettprobe import hooks, settings
    from ettprobe.record import session

    if settings.disabled() or session.is_worker:
        return False
    if current.recorder is not None:
        session.join(current.recorder, options)
        return False
    chosen = settings.resolve(guard.say, code=options)
    settings.check_writable(chosen.dir)
    if chosen.compile_cache is not None:
        import importlib  # by name: it is opt-in, and unlike the recorder may use fsspec

        cache = importlib.import_module("ettprobe.speedups.compile_cache")
        cache.check_place(chosen.compile_cache, chosen.where)
        cache.compile_cache(chosen.compile_cache)
    try:
        recorder = session.start(chosen, declared=True)
        hooks.install(recorder)
        recorder.enlist()
    except Exception as error:
        guard.fail("recording", error)
    return True


if TYPE_CHECKING:

    @overload
    def track(dir: F, /) -> F: ...
    @overload
    def track(
        dir: str | os.PathLike[str] | None = None,
        *,
        listen: str | None = None,
        peak_flops: float | None = None,
        flops: str | bool | None = None,
        tokens_per_step: float | None = None,
        flops_per_step: float | None = None,
        label: Mapping[str, str] | str | None = None,
        spool: str | os.PathLike[str] | None = None,
        textfile: str | os.PathLike[str] | None = None,
        pushgateway: str | None = None,
        hang_timeout: float | str | None = None,
        hang_limit: Mapping[str, float | str] | str | None = None,
    ) -> Block: ...


def track(
    dir: Any = None,
    *,
    listen: str | None = None,
    peak_flops: float | None = None,
    flops: str | bool | None = None,
    tokens_per_step: float | None = None,
    flops_per_step: float | None = None,
    label: Mapping[str, str] | str | None = None,
    spool: str | os.PathLike[str] | None = None,
    textfile: str | os.PathLike[str] | None = None,
    pushgateway: str | None = None,
    hang_timeout: float | str | None = None,
    hang_limit: Mapping[str, float | str] | str | None = None,
) -> Any:
    """A block or decorator that records this process and installs the hooks.

    Inside `ettprobe run` or another `track`, it joins the recording. A bad option raises
    `ValueError` on entry; nothing raises after that.
    """
    if callable(dir):
        return _Track({})(dir)
    options = {"dir": dir, "listen": listen, "peak_flops": peak_flops, "flops": flops}
    options |= {"label": label, "spool": spool, "textfile": textfile, "pushgateway": pushgateway}
    options |= {"hang_timeout": hang_timeout, "hang_limit": hang_limit}
    return _Track(options | {"tokens_per_step": tokens_per_step, "flops_per_step": flops_per_step})


def boot() -> None:
    """Runs in each interpreter under `ettprobe run`. It records only if it turns out to train."""
    from ettprobe import hooks, settings
    from ettprobe.record import imports, session

    if not settings.disabled() and current.recorder is None:
        hooks.install(session.start(settings.resolve(guard.say), declared=False))
        imports.watcher.start()
