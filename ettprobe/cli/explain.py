"""`ettprobe explain`."""

import click

from ettprobe.cli import files, options

LOG = click.Path(allow_dash=True, readable=False)


@click.command("explain")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=LOG)
@options.json_option
def command(logs: tuple[str, ...], as_json: bool) -> None:
    """Say why a job failed, from its log. It need not have run under ettprobe.

    Several logs are taken to be one job's, and - is standard input.

    \b
      ettprobe explain slurm-123.out
      ettprobe explain node*.log dmesg.txt --json
      kubectl logs --previous trainer-0 | ettprobe explain -
    """
    from ettprobe.diagnosis.logs import episodes, verdict
    from ettprobe.views import explanation

    found = verdict.explain([episodes.read_path(log) for log in dict.fromkeys(logs)])
    if as_json:
        files.show_json(found)
    else:
        files.show(explanation.as_text(found))
