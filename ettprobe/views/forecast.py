"""A Forecast as text."""

import textwrap
from collections.abc import Callable, Iterator

from ettprobe.diagnosis.forecast import Forecast
from ettprobe.words import counted, duration, percent


def as_text(forecast: Forecast) -> str:
    title = f"At {counted(forecast.gpus, 'GPU')}" if forecast.gpus else "Forecast"
    tables = {title: list(_results(forecast)), "From": list(_inputs(forecast))}
    width = max(len(name) for rows in tables.values() for name, _ in rows)
    blocks = [
        "\n".join([head, *(f"  {name:{width}}  {text}" for name, text in rows)])
        for head, rows in tables.items()
    ]
    if "caution" in forecast.sources:
        blocks.append(textwrap.fill(forecast.sources["caution"], 80, break_on_hyphens=False))
    if forecast.worst:
        blocks.append("A range holds 8 times in 10, given how few failures were counted.")
    if (bursts := forecast.bursts_add_at_most or 0.0) >= 0.01:
        blocks.append(
            "This takes failures to be independent. Where they come in bursts, as in a real\n"
            f"cluster's trace, ETT is up to {100 * bursts:.1f} points higher."
        )
    return "\n\n".join(blocks)


def _results(forecast: Forecast) -> Iterator[tuple[str, str]]:
    def ranged(name: str, shown: Callable[[float], str]) -> str:
        text = shown(getattr(forecast, name))
        if forecast.worst and forecast.best:
            ends = sorted(getattr(outlook, name) for outlook in (forecast.worst, forecast.best))
            text += f"  ({shown(ends[0])} to {shown(ends[1])})"
        return text

    yield "mean time to failure", ranged("mttf_seconds", duration)
    yield "failures a day", ranged("failures_per_day", _per_day)
    if forecast.best_interval_seconds is None:
        yield "best interval, ETT", "n/a: give --save, the time for which one save blocks"
        return
    yield "best interval", ranged("best_interval_seconds", duration) + _in_seconds(forecast)
    yield "ETT at the best", ranged("ett", percent)
    if forecast.interval_seconds is not None:
        yield f"ETT at {duration(forecast.interval_seconds)}", ranged("ett_at_interval", percent)


def _per_day(count: float) -> str:
    return f"{count:,.0f}" if count > 99 else f"{count:.2f}" if count >= 0.1 else f"{count:.2g}"


def _in_seconds(forecast: Forecast) -> str:
    """Trainers take an interval in seconds."""
    best = forecast.best_interval_seconds or 0.0
    return f", or {best:,.0f} s" if best >= 600 and not forecast.worst else ""


def _inputs(forecast: Forecast) -> Iterator[tuple[str, str]]:
    sources = forecast.sources
    yield "failures", sources["failures"]
    if "other_failures" in sources:
        yield "other failures", sources["other_failures"]
    if forecast.save_seconds is not None:
        yield "a save", f"{duration(forecast.save_seconds)}: {sources['save']}"
    yield "a restart", f"{duration(forecast.restart_seconds)}: {sources['restart']}"
    if forecast.loop_share < 1:
        yield "data waits, eval, other", f"{percent(1 - forecast.loop_share)} of the run's loop"
