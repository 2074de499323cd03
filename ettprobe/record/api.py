"""The calls that a trainer can make. Outside a recording they do nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from ettprobe.record import current, guard
from ettprobe.record.guard import guarded

TYPE_CHECKING = False  # `typing` would be half of `import ettprobe`
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, TypeVar, overload

    from ettprobe.record.recorder import Recorder

    T = TypeVar("T")
    F = TypeVar("F", bound=Callable[..., Any])


class Block:
    """A context manager that is also a decorator."""

    __slots__ = ()

    def __enter__(self) -> None:
        raise NotImplementedError

    def __exit__(self, type: Any, error: BaseException | None, traceback: Any) -> None:
        raise NotImplementedError

    def __call__(self, function: F) -> F:
        import inspect  # late: it would double `import ettprobe`

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("ettprobe cannot decorate a generator: use `with` inside it")

        @functools.wraps(function)
        async def await_in_block(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        @functools.wraps(function)
        def call_in_block(*args: Any, **kwargs: Any) -> Any:
            if current.tracing():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return await_in_block if inspect.iscoroutinefunction(function) else call_in_block  # type: ignore[return-value]


class _Step(Block):
    """Here and in the other calls of each step, `guarded` is written out for speed."""

    __slots__ = ()

    def __enter__(self) -> None:
        if (recorder := current.recorder) is None:
            return
        if not recorder.depth:
            try:
                if recorder.on_training or recorder.evals.open or not recorder.declared:
                    recorder.step_declared()
                clock = recorder.clock
                recorder.step_start = clock()
                if recorder.meter is not None and recorder.meter.busy:
                    recorder.meter.start()
            except Exception as error:
                guard.fail("steps", error)
        recorder.depth += 1  # last: after an interrupt above, no `__exit__` follows

    def __exit__(self, type: Any, error: BaseException | None, traceback: Any) -> None:
        # With no depth, the recording began inside the block.
        if (recorder := current.recorder) is None or not recorder.depth:
            return
        recorder.depth -= 1
        if error is None and not recorder.depth and not recorder.capturing:
            try:
                clock = recorder.clock
                recorder.complete_step(clock())
            except Exception as fault:
                guard.fail("steps", fault)


_STEP = _Step()


if TYPE_CHECKING:

    @overload
    def step() -> Block: ...
    @overload
    def step(function: F, /) -> F: ...


def step(function: Any = None, /) -> Any:
    """A block or decorator that marks one training step, and turns step detection off."""
    if function is None:
        # The one kind of block that Dynamo can break a graph in.
        return contextlib.nullcontext() if current.tracing() else _STEP
    if not callable(function):
        raise TypeError("ettprobe.step() takes no number: the probe counts the steps")
    return _STEP(function)


class _Phase(Block):
    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        if (recorder := current.recorder) is not None and "phases" not in guard.broken:
            try:
                recorder.declarations.enter_phase(self.name)
            except Exception as error:
                guard.fail("phases", error)

    def __exit__(self, type: Any, error: BaseException | None, traceback: Any) -> None:
        if (recorder := current.recorder) is not None:
            try:
                recorder.declarations.leave_phase(self.name, error is None)
            except Exception as fault:
                guard.fail("phases", fault)


_phase_named = functools.lru_cache(maxsize=256, typed=True)(_Phase)


def phase(name: str) -> Block:
    """A block or decorator whose time goes to `name`: a category, an init stage or any word."""
    if not isinstance(name, str):
        raise TypeError('ettprobe.phase() takes a name, as in ettprobe.phase("eval")')
    return contextlib.nullcontext() if current.tracing() else _phase_named(name)  # type: ignore[return-value]


def count(*, tokens: float = 0, samples: float = 0, flops: float = 0) -> None:
    """Adds this rank's share to the step under way. Declared FLOPs replace counted ones."""
    if current.tracing() or (recorder := current.recorder) is None or "counts" in guard.broken:
        return
    try:
        recorder.declarations.count(tokens, samples, flops)
    except Exception as error:
        guard.fail("counts", error)


class Batches(Iterator["T"]):
    """An iterable whose waits are timed. It can be iterated as often as its source."""

    def __init__(self, source: Iterable[T]) -> None:
        self._source = source
        self._timed: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        # A loader is known by itself, so that wrapping it anew in each epoch changes nothing.
        call = _begin_wait(self._source if type(self._source).__weakrefoffset__ else self, False)
        timed = None
        try:
            timed = self._timed = _Timed(iter(self._source))
        finally:
            _started(call, timed)
        return timed

    def __next__(self) -> T:
        return next(self._timed or iter(self))

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)


class _Timed(Iterator["T"]):
    def __init__(self, iterator: Iterator[T]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        call, exhausted = _begin_wait(self, True), True
        try:
            batch, exhausted = next(self._iterator), False
        finally:
            _drew(call, exhausted)
        return batch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterator, name)


@guarded("data_wait")
def _begin_wait(recorder: Recorder, holder: object, draws: bool) -> Any:
    return recorder.loaders.begin(holder, "batches()", draws)


@guarded("data_wait")
def _started(recorder: Recorder, call: Any, iterator: object) -> None:
    if call is not None:
        recorder.loaders.started(call, iterator)


@guarded("data_wait")
def _drew(recorder: Recorder, call: Any, exhausted: bool) -> None:
    if call is not None:
        recorder.loaders.drew(call, exhausted)


def batches(iterable: Iterable[T]) -> Batches[T]:
    """Times a data source that no hook sees."""
    return Batches(iterable)


def saved(future: Any = None) -> None:
    """The steps so far are saved: now, or when `future` succeeds."""
    _saved(future)


@guarded("checkpoints")
def _saved(recorder: Recorder, future: Any) -> None:
    recorder.declarations.saved(future)


def resumed_from(step: int) -> None:
    """The state now loaded holds this many steps; 0 for a fresh start."""
    _resumed_from(step)


@guarded("resumes")
def _resumed_from(recorder: Recorder, step: int) -> None:
    recorder.declarations.resumed_from(step)


# For Dynamo to skip: our frames that call only our code, and those that call the user's.
LEAVES = (
    *(step, phase, count, saved, resumed_from, batches),
    *(_Step.__enter__, _Step.__exit__, _Phase.__init__, _Phase.__enter__, _Phase.__exit__),
    *(Batches.__init__, _Timed.__init__, _Timed.__iter__),
)


def wrappers() -> tuple[Any, ...]:
    return _STEP(step), Batches.__iter__, Batches.__next__, _Timed.__next__
