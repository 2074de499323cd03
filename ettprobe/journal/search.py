"""Finds runs below a folder or URL, and says why a place is none."""

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ettprobe.journal import location
from ettprobe.journal.disk import DISK
from ettprobe.journal.store import Store, StoreError, open_store
from ettprobe.journal.urls import Url

URLS_AT_ONCE = 16


def find_runs(root: Path | Url, depth: int) -> list[Path | str]:
    """Raises `JournalError` only if the root itself cannot be read."""
    store, level = open_store(root), [""]
    found: list[str] = []
    with ThreadPoolExecutor(URLS_AT_ONCE) as pool:
        for _ in range(depth + 1):
            looks = list(pool.map(lambda folder: _look(store, folder), level))
            found += [folder for folder, look in zip(level, looks, strict=True) if look is None]
            level = [folder for look in looks for folder in look or ()]
    return [_below(root, folder.rstrip("/")) for folder in sorted(found)]


def _look(store: Store, folder: str) -> list[str] | None:
    """None for a run, else the folders inside."""
    try:
        with DISK.timed():
            names = [name for name, size in store.list(folder).items() if size is None and name]
            if "journal" in names and _holds_journals(store, folder + "journal"):
                return None
    except StoreError as error:
        if folder and error.lasting:
            return []  # someone else's
        raise
    return [f"{folder}{name}/" for name in names if name[0] != "."]


def _holds_journals(store: Store, folder: str) -> bool:
    names = store.list(folder)
    return any(location.is_events(name) or name.endswith(location.STREAM) for name in names)


def _below(root: Path | Url, folder: str) -> Path | Url:
    if isinstance(root, Path):
        return root / folder
    return root.child(folder) if folder else root


def fingerprint(run: Path | Url) -> int:
    store = open_store(run)
    entries = store.list("journal")
    for stream in [name for name in entries if name.endswith(location.STREAM)]:
        blocks = [name for name in store.list(f"journal/{stream}") if name.isdecimal()]
        for name, size in store.list(f"journal/{stream}/{max(blocks)}").items() if blocks else ():
            entries[f"{stream}/{name}"] = size
    return hash(frozenset(entries.items()))


def why_empty(where: Path | Url) -> str:
    if isinstance(where, Path) and not where.is_dir():
        why = "is a file, not a run's folder" if where.exists() else "does not exist"
        return f"{where} {why}"
    if location.run_name(where) == "journal":
        return f"{where} is not a run's folder; try {str(where).rpartition('/')[0] or '.'}"
    inside = []
    with contextlib.suppress(StoreError):
        inside = find_runs(where, 1)
    if inside == [where]:
        return f"{where} holds no readable journal of a job"
    if inside:
        return f"{where} is not a run's folder; try {inside[-1]}"
    return f"{where} is not a run's folder: it holds no ettprobe journal"


def distinct(places: Iterable[Path | str]) -> dict[str, Path | str]:
    """By their text. Roots may overlap, and a link such as `runs/latest` is no second run."""
    real: dict[str, Path | str] = {}
    for place in places:
        key = os.path.realpath(place) if isinstance(place, Path) else place
        if key not in real or os.path.islink(real[key]) or key == str(place):
            real[key] = place
    return {os.fsencode(one).decode(errors="backslashreplace"): one for one in real.values()}
