"""`ettprobe doctor`: will the probe work here?"""

import importlib.util
from collections.abc import Iterator
from typing import Any

import click

from ettprobe import settings
from ettprobe.cli import files, options
from ettprobe.doctor import machine
from ettprobe.doctor.results import Check
from ettprobe.journal.text import plain

_COLORS = {"ok": "green", "warn": "yellow", "fail": "red"}


@click.command("doctor")
@options.settings_options
@options.json_option
def command(as_json: bool, **flags: Any) -> None:
    """Check this machine, and test each hook on the installed torch.

    Give it the options that the job will have. It exits with 1 if a check fails.

    \b
      ettprobe doctor
      ettprobe doctor --dir s3://bucket/runs/llama --json
    """
    chosen = settings.resolve(lambda notice: click.echo(plain(notice), err=True), flags=flags)
    checks = []
    for check in _checks(chosen):
        checks.append(check)
        if not as_json:
            _show(check)
    ok = all(check.status != "fail" for check in checks)
    if as_json:
        files.show_json({"ok": ok, "checks": checks})
    click.get_current_context().exit(0 if ok else 1)


def _checks(chosen: settings.Settings) -> Iterator[Check]:
    from ettprobe.doctor import devices, selftest  # slow to import, for other commands

    yield machine.check_probe()
    yield machine.check_port(chosen)
    yield machine.check_storage(chosen)
    # torch is imported only in the trainer, where a crash or a hang can be reported.
    if importlib.util.find_spec("torch") is None:
        remedy = "Reports work without it. To check the hooks, run doctor where the job runs."
        yield Check("torch", "warn", "not installed, so no hook was tested", remedy)
        yield from devices.check_nvml([])
        return
    truth, hooks = selftest.run()
    if truth is not None:
        yield machine.check_torch(truth.torch)
        yield from devices.check_peaks(truth.devices, chosen.peak_flops)
    yield from devices.check_nvml(truth.devices if truth else [])
    yield from hooks


def _show(check: Check) -> None:
    status = click.style(f"{check.status:4}", fg=_COLORS[check.status], bold=True)
    click.echo(f"{status}  {check.name:15} {plain(check.detail)}")
    if check.remedy:
        click.echo(f"{'':22}{check.remedy}")
