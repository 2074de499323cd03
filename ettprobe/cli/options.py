"""Flags and kinds of value that several commands share."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ettprobe import settings

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

F = TypeVar("F", bound=Callable[..., Any])


class _Completed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Text as it was typed, which a shell completes as a `dir` or a `file`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        return [CompletionItem(incomplete, type=self.name)]


PLACE = _Completed("dir")  # a folder, or a URL
FILE = _Completed("file")
_PATHS = {"dir": PLACE, "spool": PLACE, "compile_cache": PLACE, "textfile": FILE}
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_RUN_HELP = "An earlier run in the folder, from 1."
run_option = click.option("--run", type=int, metavar="N", help=_RUN_HELP)
_PERIOD_FLAGS = (
    ("--since", "WHEN", 'Count only from then: "2027-01-31 08:00", yesterday, "2h ago".'),
    ("--until", "WHEN", "Count only until then."),
    ("--last", "TIME", "Count only the last 24h, 90m, 7d..."),
)


def settings_options(command: F) -> F:
    """Adds a flag for each setting. Its value arrives as typed, for `settings.resolve`."""
    for option in reversed(settings.OPTIONS):
        command = click.option(
            option.flag,
            metavar=option.metavar,
            help=f"{option.help} Also {option.variable}.",
            multiple=option.repeats,
            type=_PATHS.get(option.name),
        )(command)
    return command


def _peak(ctx: click.Context, param: click.Parameter, text: str | None) -> Any:
    return None if text is None else settings.PEAK_FLOPS.read(text, "--peak-flops")


def peak_option(command: F) -> F:
    help = "Correct the peak of one rank's device."
    return click.option("--peak-flops", metavar="FLOP/S", callback=_peak, help=help)(command)


def run_options(command: F) -> F:
    """Adds `peak_flops` and `run`, which say how to read a folder."""
    return peak_option(run_option(command))


def period_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags of a window of time, and passes them on as one `period` argument."""

    @functools.wraps(command)
    def with_period(since: str | None, until: str | None, last: str | None, **others: Any) -> None:
        from ettprobe import timespec

        command(period=timespec.period(since, until, last), **others)

    for flag, metavar, help in reversed(_PERIOD_FLAGS):
        click.option(flag, metavar=metavar, help=help)(with_period)
    return with_period
