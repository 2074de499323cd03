"""`ettprobe calibrate`: measures and remembers a device's best matmul rates."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click
import filelock
import msgspec

from ettprobe import settings
from ettprobe.journal import atomic
from ettprobe.journal.events import Device
from ettprobe.ledger.peaks import peak_of, rate_text

if TYPE_CHECKING:
    import torch


@click.command("calibrate")
@click.option(
    "--device", metavar="DEVICE", help="cpu, cuda or cuda:N. Default: the GPU, or else the CPU."
)
def command(device: str | None) -> None:
    """Measure and remember a device's peak FLOP/s.

    MFU uses it for a device that the peak table lacks, such as a CPU. Run it on an idle device.

    \b
      ettprobe calibrate
      ettprobe calibrate --device cuda:1
    """
    try:
        import torch
    except ImportError as error:
        raise click.ClickException(f"calibrate needs torch: {error}") from None
    from ettprobe.hooks.device import cpu_name

    target = _choose(device)
    if target.type == "cuda":
        torch.cuda.set_device(target)
        card = torch.cuda.get_device_properties(target)
        facts = Device(0, "cuda", card.name, cores=card.multi_processor_count)
        click.echo(facts.name)
    else:
        torch.set_num_threads(1)
        facts = Device(0, "cpu", cpu_name())
        click.echo(f"{facts.name}, one thread")
    listed = peak_of(facts)
    rates = _measure_all(target, listed.by_dtype if listed else {})
    path = settings.peaks_file()
    try:
        remember(path, facts.name, rates)
    except OSError as error:
        raise click.ClickException(f"cannot save to {path}: {error}") from None
    click.echo(f"Saved to {path}.")
    if listed:
        click.echo(f"This device is in the peak table ({listed.note}); that entry stays in use.")
    else:
        click.echo("Jobs that start from now on count their MFU against these peaks.")


def _choose(name: str | None) -> "torch.device":
    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    known = ["cpu", *["cuda"] * bool(gpus), *(f"cuda:{index}" for index in range(gpus))]
    if name is None:
        name = "cuda" if gpus else "cpu"
    if name not in known:
        raise click.ClickException(f"no device {name!r} here; there is {', '.join(known)}")
    return torch.device("cuda:0" if name == "cuda" else name)


def _measure_all(device: "torch.device", listed: dict[str, float]) -> dict[str, float]:
    from ettprobe.doctor import matmuls

    rates = {}
    for dtype in matmuls.DTYPES[device.type]:
        try:
            rates[dtype] = matmuls.best_rate(device, dtype)
        except (RuntimeError, ValueError) as error:  # no such kernel here, or no memory
            click.echo(f"  {dtype:5} not measured: {str(error).partition(chr(10))[0]}")
            continue
        share = f"  {rates[dtype] / listed[dtype]:.0%} of the table's" if dtype in listed else ""
        click.echo(f"  {dtype:5}{rate_text(rates[dtype]):>16}{share}")
    if not rates:
        raise click.ClickException(f"no matmul ran on {device}")
    return rates


def remember(path: Path, name: str, rates: dict[str, float]) -> None:
    """Updates one device's entry. Hosts that share a home folder can do so at the same time."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock", timeout=30):
        peaks = _read_or_set_aside(path)
        peaks[name] = peaks.get(name, {}) | rates
        atomic.write(path, msgspec.json.format(msgspec.json.encode(peaks)) + b"\n")


def _read_or_set_aside(path: Path) -> dict[str, dict[str, float]]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, dict[str, float]])
    except FileNotFoundError:
        return {}
    except (msgspec.DecodeError, UnicodeDecodeError):
        descriptor, kept = tempfile.mkstemp(prefix=f"{path.name}.damaged-", dir=path.parent)
        os.close(descriptor)
        path.replace(kept)
        click.echo(f"{path} was damaged; it is kept as {kept}.", err=True)
        return {}
