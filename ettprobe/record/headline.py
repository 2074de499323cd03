"""`ettprobe.metrics()`: the monitor's figures, fetched by the writer thread from a local file."""

from __future__ import annotations

from ettprobe.record import current

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

    from ettprobe.record.recorder import Recorder

FETCH_SECONDS = 0.5
ASKED = ".asked"  # a file beside that one, which has the monitor keep the figures fresh


def metrics() -> dict[str, float]:
    """The monitor's latest headline figures, for a logger. It never blocks.

    They are a second or two old, and up to half a minute at the first call. The dict is empty until
    there are any, outside a recording, and on hosts other than rank 0's.
    """
    recorder = None if current.tracing() else current.recorder
    if recorder is None:
        return {}
    headline = recorder.part(Headline)
    headline.asked = True
    return dict(headline.figures)


class Headline:
    def __init__(self, recorder: Recorder) -> None:
        self.figures: dict[str, float] = {}
        self.asked = False
        self._recorder = recorder
        self._path: Path | None = None
        self._due = 0.0
        self._version = 0, 0  # of the file last read

    def fetch(self, now: float) -> None:
        import msgspec

        from ettprobe.journal import location

        if now < self._due:
            return
        self._due = now + FETCH_SECONDS
        try:
            self._path = self._path or location.host_file(self._recorder.settings.dir, ".json")
            if self.asked:
                self.asked = False
                self._path.with_suffix(ASKED).touch()
            # After each call to the system, this thread has to win the GIL from the trainer.
            status = self._path.stat()
            if (version := (status.st_ino, status.st_mtime_ns)) == self._version:
                return
            data, self._version = self._path.read_bytes(), version
            as_of, figures = msgspec.json.decode(data, type=tuple[float, dict[str, float]])
        except (OSError, msgspec.DecodeError):
            return  # the monitor has none yet
        if as_of >= self._recorder.began:
            self.figures = figures
