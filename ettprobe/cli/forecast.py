"""`ettprobe forecast`."""

import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from ettprobe import settings
from ettprobe.cli import files, options, progress

if TYPE_CHECKING:
    from ettprobe.diagnosis.forecast import Job

LARGEST, SMALLEST = 1e12, 1e-9
MOST_GPUS = 10**9


def _count(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    """As papers write it: 16384, 16,384 or 16k."""
    if text is None or ctx.resilient_parsing:
        return None
    found = re.fullmatch(r"([0-9]{1,10}|[0-9]{1,3}(?:[,_][0-9]{3}){1,3})([kK]?)", text)
    count = int(found[1].replace(",", "")) * (1000 if found[2] else 1) if found else 0
    if not 1 <= count <= MOST_GPUS:
        raise click.UsageError(f"{param.opts[0]} must be a count, such as 4096 (got {text!r})")
    return count


def _amount(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    """A number, or for a TIME also one with a unit. Only a save and a restart can take no time."""
    from ettprobe import timespec

    if text is None or ctx.resilient_parsing:
        return None
    flag, is_time = param.opts[0], param.metavar == "TIME"
    try:
        value = float(re.sub(r"(?<=^0) ?[a-z]+$|s$", "", text) if is_time else text)
    except ValueError:
        value = timespec.duration(text, flag) if is_time else math.nan
    if not SMALLEST <= value <= LARGEST and (value or param.name not in ("save", "restart")):
        raise click.UsageError(f"{flag} must be a positive number (got {text!r})")
    return value


def _option(*names: str, metavar: str, help: str) -> Callable[[options.F], options.F]:
    callback = _count if metavar == "N" else _amount
    return click.option(*names, metavar=metavar, callback=callback, help=help)


@click.command("forecast")
@click.argument("folder", metavar="[DIR]", required=False, type=options.PLACE)
@_option("--gpus", metavar="N", help="The size to forecast. Default: the run's.")
@_option("--nodes", metavar="N", help="The same size, in nodes.")
@_option("--save", metavar="TIME", help="How long one save blocks training.")
@_option("--restart", metavar="TIME", help="From a failure until training goes on.")
@_option("--interval", metavar="TIME", help="Between saves, to compare with the best.")
@_option("--failure-rate", metavar="RATE", help="Failures in 1,000 node-days. Default: 6.5.")
@_option("--gpus-per-node", metavar="N", help="Default: 8.")
@_option("--failures-per-day", metavar="RATE", help="Of the whole job, at --from-gpus.")
@_option("--mttf", "--mtbf", metavar="TIME", help="The whole job's, at --from-gpus.")
@_option("--from-gpus", metavar="N", help="Default: the run's size, or else --gpus.")
@options.run_option
@options.json_option
def command(folder: str | None, run: int | None, as_json: bool, **given: Any) -> None:
    """Forecast failures, the best checkpoint interval and ETT at any size.

    It starts from what the run in DIR measured. Flags replace those figures, or stand alone.

    \b
      ettprobe forecast runs/llama --gpus 4096
      ettprobe forecast --save 15s --failures-per-day 3
      ettprobe forecast --gpus 16384 --save 10s --restart 5m --interval 1h
    """
    from ettprobe.diagnosis.failure_rates import GPUS_PER_NODE
    from ettprobe.diagnosis.forecast import Job, forecast, job_of
    from ettprobe.views import forecast as view

    if run is not None and folder is None:
        raise click.UsageError("--run chooses a run in DIR; give that folder")
    if given["gpus"] and given["nodes"]:
        raise click.UsageError("give --gpus or --nodes, not both")
    given["gpus_per_node"] = given["gpus_per_node"] or GPUS_PER_NODE
    if given["nodes"]:
        given["gpus"] = given["nodes"] * given["gpus_per_node"]
    job = Job()
    if folder is not None:
        from ettprobe.analysis import report_of

        with progress.reading(settings.DIR.read(folder, "DIR")):
            job = job_of(report_of(folder, run=run))
    for name in ("save", "restart", "interval"):
        if given[name] is not None:
            setattr(job, name, given[name])
            job.sources[name] = "given"
    job.sources.setdefault("restart", "none given")
    gpus = given["gpus"] or given["from_gpus"] or job.gpus
    _set_rate(job, gpus, given)
    result = forecast(job, gpus)
    if as_json:
        files.show_json(result)
    else:
        files.show(view.as_text(result))


def _set_rate(job: "Job", gpus: int | None, given: dict[str, Any]) -> None:
    from ettprobe.diagnosis.failure_rates import DAY, PUBLISHED_RATE, node_mttf
    from ettprobe.words import counted

    rate, daily, mttf = given["failure_rate"], given["failures_per_day"], given["mttf"]
    if sum(value is not None for value in (rate, daily, mttf)) > 1:
        raise click.UsageError("give one of --failure-rate, --failures-per-day and --mttf")
    if given["from_gpus"] and not (daily or mttf):
        raise click.UsageError("--from-gpus says where --failures-per-day or --mttf was measured")
    if rate or daily or mttf:
        job.rate_per_gpu, job.rate_range, job.fixed_rate = None, None, 0.0
        for name in ("other_failures", "caution"):
            job.sources.pop(name, None)
    if daily or mttf:
        whole = daily / DAY if daily else 1 / mttf
        job.sources["failures"] = f"{whole * DAY:,.4g} a day: given"
        if gpus is None:
            job.fixed_rate = whole
        else:
            size = given["from_gpus"] or job.gpus or gpus
            job.rate_per_gpu = whole / size
            job.sources["failures"] += f" for {counted(size, 'GPU')}"
    elif gpus is None:
        raise click.UsageError("give a run's folder, --gpus, --failures-per-day or --mttf")
    elif job.rate_per_gpu is None:
        job.rate_per_gpu = 1 / node_mttf(1 / given["gpus_per_node"], rate or PUBLISHED_RATE)
        source = ": given" if rate else ", as Kokolis et al. measured at Meta"
        job.sources["failures"] = f"{rate or PUBLISHED_RATE:g} in 1,000 node-days{source}"
