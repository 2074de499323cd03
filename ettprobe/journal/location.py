"""Where a run's journals are."""

import contextlib
import errno
import itertools
import os
import re
import stat
import time
from collections.abc import Hashable
from pathlib import Path

from ettprobe.journal import urls
from ettprobe.journal.events import FORMAT, Process
from ettprobe.journal.text import clean

EVENTS, ROWS = ".jsonl", ".rows"
STREAM = ".segments"  # a folder of one host's uploads
SEARCH_DEPTH = 4
MEMORY = Path("/dev/shm")  # for what must work while a disk hangs or is full


class JournalError(ValueError):
    """A run cannot be read. The message is one line for the user."""


def why_unreadable(place: Path | str, error: Exception) -> str:
    """Damage can raise anything, and must stop no other run."""
    if isinstance(error, JournalError):
        return clean(str(error), 1000)
    why = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
    return clean(f"cannot read {place}: {why}", 1000)


def journal_folder(run: Path) -> Path:
    # A subfolder, so that a run can share its folder with checkpoints.
    return run / "journal"


def resolve(where: Path | str) -> Path | urls.Url:
    try:
        return urls.parse(where)
    except ValueError as error:
        raise JournalError(f"a run's location {error}") from None


def check_format(name: Path | str, version: int) -> None:
    if version > FORMAT:
        raise JournalError(
            f"{name} has journal format {version}, and this ettprobe reads up to {FORMAT}:"
            " upgrade ettprobe"
        )


def run_name(run: Path | str) -> str:
    where = resolve(run)
    path = os.path.abspath(where) if isinstance(where, Path) else where
    return os.fsencode(path.rpartition("/")[2]).decode(errors="replace")


def find_runs(root: Path | str, depth: int = SEARCH_DEPTH) -> list[Path | str]:
    """The runs' folders at `root` or up to `depth` levels below it, sorted."""
    from ettprobe.journal import search  # late, as no trainer may import it

    return search.find_runs(resolve(root), depth)


def fingerprint(run: Path | str) -> Hashable:
    """Changes when the run's journals do. It reads none of them."""
    from ettprobe.journal import search

    return search.fingerprint(resolve(run))


def private_folder(root: Path | None = None) -> Path:
    """This user's own, under `root` or the temporary folder. It need not exist.

    Anyone can take a name there first. Then it is the next free one, with a number.
    """
    import tempfile  # late, as `ettprobe run` seldom needs it before the job starts

    first = Path(root or tempfile.gettempdir(), f"ettprobe-{os.getuid()}")
    if _is_own(first):
        return first
    # One in use stays in use, even if an earlier name has since become free.
    if own := sorted(filter(_is_own, first.parent.glob(f"{first.name}.*"))):
        return own[0]
    later = (first.with_suffix(f".{number}") for number in itertools.count(1))
    names = itertools.chain([first], later)
    return next(path for path in names if not os.path.lexists(path) or _is_own(path))


def make_private_folder(root: Path | None = None) -> Path:
    """Write only below what this returns: a name that is still free can become anyone's."""
    while not _is_own(folder := private_folder(root)):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            if not _is_own(folder):  # a file system that maps owners
                folder.rmdir()
                raise PermissionError(errno.EACCES, "it belongs to another user", str(folder))
    if folder.lstat().st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def _is_own(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def host_key(place: str) -> str:
    import hashlib

    return hashlib.sha256(os.fsencode(f"{os.uname().nodename}:{place}")).hexdigest()[:16]


def host_file(run: Path, suffix: str) -> Path:
    """A file about this run on local disk, in a folder that only this user can enter."""
    return make_private_folder() / (host_key(os.path.realpath(run)) + suffix)


def new_stream() -> str:
    return f"{int(time.time())}{_host_part(os.uname().nodename)}{os.urandom(4).hex()}{STREAM}"


def new_stem(process: Process) -> str:
    """A file name that no other process has, even where hosts and pids repeat."""
    started = int(process.t + process.epoch)
    return f"{started}{_host_part(process.host)}{process.role}-{process.pid}-{os.urandom(2).hex()}"


def _host_part(host: str) -> str:
    return "-" + re.sub(r"[^\w-]", "_", host) + "-"


def is_events(name: str) -> bool:
    return name.endswith(EVENTS) and name[0] != "."


def journal_names(run: Path) -> list[str]:
    try:
        return sorted(os.listdir(journal_folder(run)))
    except (FileNotFoundError, NotADirectoryError):
        return []


def event_files(
    run: Path, ranks_on: str | None = None, names: list[str] | None = None
) -> list[Path]:
    """Every process's, or only those of the ranks on one host."""
    folder, part = journal_folder(run), _host_part(ranks_on) + "rank-" if ranks_on else ""
    names = journal_names(run) if names is None else names
    return [folder / name for name in names if is_events(name) and part in name]
