"""Checks of the machine: versions, the port and the folder."""

import contextlib
import errno
import os
import platform
import re
import shutil
import socket
import tempfile
from pathlib import Path

from ettprobe import settings
from ettprobe.doctor.results import Check
from ettprobe.journal import location
from ettprobe.journal.store import StoreError, open_store
from ettprobe.version import __version__

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 14)
LOW_DISK_BYTES = 100 << 20


def check_probe() -> Check:
    detail = f"{__version__} on Python {platform.python_version()}"
    if settings.disabled():
        detail += "; ETTPROBE_DISABLE is set, so jobs record nothing"
        return Check("ettprobe", "warn", detail, "Unset ETTPROBE_DISABLE.")
    return Check("ettprobe", "ok", detail)


def check_torch(version: str) -> Check:
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if OLDEST_TORCH <= release <= NEWEST_TORCH:
        return Check("torch", "ok", version)
    known = "{}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)
    remedy = f"Rely only on the hooks that pass below, or install torch {known}."
    return Check("torch", "warn", f"{version} is not supported", remedy)


def check_port(chosen: settings.Settings) -> Check:
    """Binds the address for a moment, and neither listens nor connects."""
    if chosen.address is None:
        return Check("port", "ok", "off, so there is no /metrics")
    try:
        found = socket.getaddrinfo(*chosen.address, type=socket.SOCK_STREAM)
        family, kind, _, _, address = found[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            remedy = "A job would record, but wait for the port. Choose another with --listen."
            return Check("port", "warn", f"{chosen.listen} is in use", remedy)
        remedy = "Give --listen an address of this host and a port above 1023, or off."
        return Check("port", "fail", f"cannot bind {chosen.listen}: {error}", remedy)
    return Check("port", "ok", f"{chosen.listen} is free")


def check_storage(chosen: settings.Settings) -> Check:
    """With a spool, also writes, lists, reads and deletes one small file at the destination."""
    local = check_folder(chosen.dir)
    if chosen.destination is None or local.status == "fail":
        return local
    store, name = open_store(chosen.destination, tries=1), f"doctor-{os.urandom(4).hex()}"
    try:
        store.put(name, b"\n")
        try:
            store.list("journal")
            store.get(name)
        finally:
            with contextlib.suppress(StoreError):  # a job needs no right to delete
                store.delete(name)
    except StoreError as error:
        remedy = "Check the URL, the endpoint and the credentials. A job would only spool."
        return Check("folder", "fail", f"cannot use {chosen.where}: {error.reason}", remedy)
    detail = f"{chosen.where} can be written and read; the spool {local.detail}"
    return Check("folder", local.status, detail, local.remedy)


def check_folder(run: Path) -> Check:
    """Writes a real file where the journal would go or be made, and leaves nothing behind."""
    target = location.journal_folder(run)
    shown = os.fsencode(run).decode(errors="replace")
    remedy = "Choose a writable folder with --dir."
    try:
        if not settings.check_writable(run):
            return Check("folder", "fail", f"{shown} does not answer", remedy)
        nearest = next(path for path in (target, *target.parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\n")
            os.fsync(file.fileno())
        free = shutil.disk_usage(nearest).free
    except settings.SettingsError as error:
        return Check("folder", "fail", str(error).encode(errors="replace").decode(), remedy)
    except OSError as error:
        return Check("folder", "fail", f"cannot record to {shown}: {error.strerror}", remedy)
    if free < LOW_DISK_BYTES:
        remedy = "Make room, or choose another disk with --dir."
        return Check("folder", "warn", f"{shown} has only {free / 1e6:.0f} MB free", remedy)
    return Check("folder", "ok", f"{shown} can be written; {free / 1e9:.1f} GB free")
