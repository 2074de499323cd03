"""The `ettprobe` command."""

import gc
import importlib
import sys

import click

from ettprobe.version import __version__

COMMANDS = (
    *("run", "report", "top", "explain", "compare", "forecast"),
    *("ls", "hosts", "serve", "calibrate", "doctor"),
)
_READ_ONCE = ("report", "explain", "compare", "forecast", "ls", "hosts")


class _LazyGroup(click.Group):
    """Imports only the command that runs, since `run` stands between the user and the job."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"{__name__}.{cmd_name}").command  # type: ignore[no-any-return]


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ettprobe")
def group() -> None:
    """Where a PyTorch training job's wall time went, across ranks and restarts.

    \b
      ettprobe run --dir runs/llama -- torchrun --nproc-per-node 8 train.py
      curl localhost:9388/metrics
      ettprobe top runs/llama
      ettprobe report runs/llama

    \b
    For completion, put this in ~/.bashrc (or use zsh_source in ~/.zshrc):
      eval "$(_ETTPROBE_COMPLETE=bash_source ettprobe)"
    """


def main() -> None:
    from ettprobe.journal.location import JournalError
    from ettprobe.settings import SettingsError

    if sys.argv[1:2] and sys.argv[1] in _READ_ONCE:
        from ettprobe.cli import stuck

        gc.set_threshold(100_000)  # searching a large run's events for cycles takes seconds
        stuck.watch(sys.argv[2:], 2 if sys.argv[1] == "compare" else 1)  # its 1 is a failed gate
    try:
        sys.exit(group.main(sys.argv[1:] or ["--help"], "ettprobe", standalone_mode=False))
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except SettingsError as error:
        _fail(str(error), 2)
    except JournalError as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(130)


def _fail(message: str, code: int) -> None:
    from ettprobe.cli import files

    files.say(message)
    sys.exit(code)
