"""`ettprobe hosts`."""

import shutil
from typing import TYPE_CHECKING

import click

from ettprobe.cli import files, options
from ettprobe.cli.ls import read_runs

if TYPE_CHECKING:
    from ettprobe.ledger.windows import Period


@click.command("hosts")
@click.argument("roots", metavar="[DIR]...", nargs=-1, type=options.PLACE)
@options.period_options
@options.json_option
@click.option("--exclude", is_flag=True, help="Print only the list, for sbatch --exclude.")
def command(roots: tuple[str, ...], period: "Period | None", as_json: bool, exclude: bool) -> None:
    """List hosts that fail or straggle more than chance allows.

    Each DIR is a folder or URL with runs below it; the default is ettprobe-runs.

    \b
      ettprobe hosts runs/ --last 30d
      sbatch --exclude="$(ettprobe hosts runs/ --exclude)" train.sbatch
    """
    from ettprobe.diagnosis.hosts import compare
    from ettprobe.views import hosts as view

    if as_json and exclude:
        raise click.UsageError("give --json or --exclude, not both")
    reports, unreadable = read_runs(roots, period)
    hosts = compare(one for runs in reports.values() for one in runs if one.wall_seconds)
    hosts.unreadable = unreadable
    if as_json:
        files.show_json(hosts)
    elif exclude:
        click.echo(",".join(hosts.exclude))
    else:
        files.show(view.as_table(hosts, shutil.get_terminal_size().columns))
