"""What a command writes. A file is checked before the slow part, and replaced whole."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from ettprobe.journal.text import plain


class Output:
    """A file's name, or `-` for standard output."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_stdout = name in ("-", "/dev/stdout")
        self.path = Path(os.path.realpath(os.path.expanduser(name)))  # a link stays a link

    def check(self) -> None:
        if self.is_stdout:
            return
        with self._explained():
            if self.path.is_dir() or self.name.endswith("/"):
                raise OSError(errno.EISDIR, "it names a folder")
            if self.path.exists() and not os.access(self.path, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            if not self._is_special():
                with self._draft():
                    pass

    def write(self, data: bytes) -> None:
        if self.is_stdout:
            click.echo(data, nl=False)
            return
        with self._explained():
            if self._is_special():
                Path(self.name).write_bytes(data)
                return
            with self._draft() as draft:
                with draft.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())  # a network disk reports that it is full only now
                draft.replace(self.path)

    def _is_special(self) -> bool:
        """A device or a pipe, which a rename would replace."""
        return os.path.exists(self.name) and not os.path.isfile(self.name)

    @contextlib.contextmanager
    def _draft(self) -> Iterator[Path]:
        draft = self.path.with_name(f".ettprobe-{os.urandom(6).hex()}")
        draft.touch(exist_ok=False)
        try:
            if self.path.exists():
                shutil.copymode(self.path, draft)
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            why = "its folder does not exist" if error.errno == errno.ENOENT else error.strerror
            raise click.UsageError(f"cannot write {self.name}: {why}") from None


def show(text: str) -> None:
    """To standard output, whatever that can encode."""
    click.echo(text.encode(sys.stdout.encoding, "replace"))


def show_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def say(message: str) -> None:
    """One line on standard error, which a terminal shows as text."""
    click.echo(f"ettprobe: {plain(message)}", err=True)
