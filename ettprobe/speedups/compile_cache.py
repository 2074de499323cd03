"""A compile cache that travels: the trainer's side. docs/startup.md describes it.

Torch compiles into a private folder on this host. A courier process fills that folder from the
URL and stores what is new in it, so the trainer only ever waits for the first fetch.
"""

import atexit
import contextlib
import fcntl
import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ettprobe import settings
from ettprobe.journal.text import clean
from ettprobe.journal.urls import DRIVERS, Url
from ettprobe.on_import import when_imported
from ettprobe.record import current
from ettprobe.record.guard import say
from ettprobe.speedups import torch_private
from ettprobe.speedups.compiled import folder as local

FETCH_SECONDS = 60.0
EXIT_SECONDS = 10.0

OPTION = settings.COMPILE_CACHE
_ORDERS = "ETTPROBE_COURIER"
# Not `-m`, which would let files in the job's folder shadow the courier's imports.
_COURIER = """\
import sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]
from ettprobe.speedups.compiled import courier
courier.main()"""

_joined: "Cache | None" = None


def compile_cache(url: str | os.PathLike[str]) -> None:
    """Keeps what `torch.compile` builds at `url`, a folder or an fsspec URL, for later starts.

    Call it in each rank before the first compile; before `import torch` is best, as the fetch then
    overlaps the import. Loading the cache runs code, so only people you trust may write to `url`.
    A bad `url` raises `ValueError`. A cache that is missing, stale or damaged only costs time.
    """
    where = asked = OPTION.read(url, "compile_cache(url)")
    if settings.disabled():
        return
    if _joined is not None:
        where = _joined.where
    elif os.environ.get(OPTION.variable):
        where = OPTION.read(os.environ[OPTION.variable], OPTION.variable)
    if where != asked:
        say(clean(f"the compile cache at {where} overrides compile_cache({asked})", 1000))
    check_place(where, current.recorder.settings.where if current.recorder else None)
    _join(where)


def check_place(where: Path | Url, run: Path | Url | None) -> None:
    """Raises `SettingsError`. People share a run's folder, and must not share code with it."""
    if isinstance(where, Url) and where.scheme in ("http", "https", "memory"):
        problem = "use a folder, or a URL such as s3://bucket/cache"
    elif run is not None and f"{_real(where)}/".startswith(f"{_real(run)}/"):
        problem = f"loading it runs code, so it must be outside the run's folder, {run}"
    elif (problem := _lacks_driver(where)) == "":
        return
    raise settings.SettingsError(f"cannot keep the compile cache at {where}: {problem}")


def _real(where: Path | Url) -> str:
    return os.path.realpath(where) if isinstance(where, Path) else where


def _lacks_driver(where: Path | Url) -> str:
    if isinstance(where, Url) and where.scheme not in DRIVERS:
        from ettprobe.journal.store import driver_of

        try:
            driver_of(where)
        except ValueError as error:
            return f"it {error}"
    return ""


def boot() -> None:
    """Runs in each interpreter under `ettprobe run`. One that never imports torch does nothing."""
    if os.environ.get(OPTION.variable) and not settings.disabled():
        sys.meta_path.insert(0, _OnTorch(OPTION.read(os.environ[OPTION.variable], OPTION.variable)))


class _OnTorch:
    """A finder that finds nothing. It tells when torch's import begins."""

    def __init__(self, where: Path | Url) -> None:
        self._where: Path | Url | None = where

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "torch" and self._where is not None:
            where, self._where = self._where, None
            _join(where)


def _join(where: Path | Url) -> None:
    global _joined
    if _joined is None:
        with _only_costs_time(where):
            _joined = Cache(where)


@contextlib.contextmanager
def _only_costs_time(where: Path | Url) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        say(clean(f"the compile cache at {where} is not in use: {error}", 600))


def _harmless(method: Callable[..., None]) -> Callable[..., None]:
    """For when the folder has been deleted or its disk is full."""

    @functools.wraps(method)
    def call(self: "Cache", *args: Any) -> None:
        with _only_costs_time(self.where):
            method(self, *args)
            for note in self.folder.take_notes():
                say(note)

    return call


class Cache:
    def __init__(self, where: Path | Url) -> None:
        self.where = where
        self._facts = local.platform()
        self.folder = local.Folder.make(where, self._facts)
        self._fetch: Path | None = None
        self._fetched = self._compiled = False
        self._stalled = False  # then nothing waits for the courier again
        with self.folder.door():
            self._presence = self.folder.lock("trainers", fcntl.LOCK_SH)  # held until exit
            self._summon_courier()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.folder.inductor)
        os.environ["TRITON_CACHE_DIR"] = str(self.folder.triton)
        when_imported("torch._dynamo.config", lambda _: self._ask_for_fetch())
        for module, install in torch_private.CACHE_HOOKS:
            when_imported(module, functools.partial(self._hook, install))
        atexit.register(self._flush)

    def _summon_courier(self) -> None:
        lock = self.folder.try_lock("courier")
        if lock is None:
            return
        try:
            list(self.folder.take_notes())  # of an earlier job
            self._fetch = self.folder.ask(local.FETCH)
            url = self.where.full if isinstance(self.where, Url) else str(self.where)
            orders = json.dumps([str(self.folder.path), url, self._facts, lock])
            program = [sys.executable, "-c", _COURIER, str(Path(__file__).parents[2]), _ORDERS]
            # Through a shell that ends at once, so that the trainer is left with no child.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *program],
                env={**os.environ, _ORDERS: orders, "ETTPROBE_LAUNCH": ""},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock],
                start_new_session=True,
            )
        finally:
            os.close(lock)

    def _hook(self, install: Callable[[Any, "Cache"], None], module: Any) -> None:
        try:
            install(module, self)
        except (AttributeError, KeyError) as error:
            say(f"part of the compile cache is off, as this torch is not as expected ({error})")

    def _ask_for_fetch(self) -> None:
        """Not earlier, or each of a loader's spawned workers would ask."""
        with _only_costs_time(self.where):
            self._fetch = self._fetch or self.folder.ask(local.FETCH)

    def _wait(self, request: Path, seconds: float, consequence: str) -> None:
        if not self._stalled and not self.folder.wait(request, seconds):
            self._stalled = True
            say(clean(f"the compile cache at {self.where} does not answer, so {consequence}", 600))

    @_harmless
    def before_compile(self) -> None:
        if not self._fetched and self._fetch is not None:
            self._fetched = True
            self._wait(self._fetch, FETCH_SECONDS, "compiling goes on without it")

    @_harmless
    def fetch_header(self, name: str) -> None:
        request = self.folder.ask(local.HEADER + name)
        self._wait(request, FETCH_SECONDS, "compiling goes on without it")

    @_harmless
    def changed(self) -> None:
        self._compiled = True
        if os.environ.get("TORCHINDUCTOR_CACHE_DIR") != str(self.folder.inductor):
            say("the compile cache is not in use, as TORCHINDUCTOR_CACHE_DIR has been changed")
        rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or "0"
        self.folder.ask(local.LEAD_COMPILED if rank == "0" else local.COMPILED)

    @_harmless
    def _flush(self) -> None:
        """A container or an allocation ends with its trainer, and takes the courier along."""
        if self._compiled:
            request = self.folder.ask(local.FLUSH)
            self._wait(request, EXIT_SECONDS, "the last compiles may not be stored")
