"""Figures as short text, for the diagnosis and the views alike."""

import time


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "n/a"
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 1e-6 else "0 s"
    if seconds < 599.95:
        return f"{seconds:.1f} s" if seconds else "0 s"
    minutes, hours = round(seconds / 60), round(seconds / 3600)
    if seconds < 3599.5:
        return f"{round(seconds) // 60} min {round(seconds) % 60} s"
    if minutes < 48 * 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{hours // 24} d {hours % 24} h"


def moment(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_time))


def percent(ratio: float | None) -> str:
    return "n/a" if ratio is None else f"{ratio:.1%}"


def scaled(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T", "P", "E", "Z"):
        if abs(value) < 999.5 or prefix == "Z":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}".rstrip()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def money(amount: float, total: float | None = None) -> str:
    """In the currency of the price that was given. The parts of a total get the same digits."""
    return f"{amount:,.{4 if 0 < (amount if total is None else total) < 0.1 else 2}f}"


def first_line(text: str, limit: int = 200) -> str:
    return clipped(text.strip().partition("\n")[0], limit)


def clipped(line: str, limit: int) -> str:
    return line if len(line) <= limit else line[: limit - 3] + "..."


def ranks(numbers: list[int], most: int = 6) -> str:
    """As `ranks 0-4, 6`, or only how many if that would take more than `most` ranges."""
    known = set(numbers)
    lows = sorted(number for number in known if number - 1 not in known)
    highs = sorted(number for number in known if number + 1 not in known)
    if not 0 < len(lows) <= most:
        return counted(len(known), "rank")
    pairs = zip(lows, highs, strict=True)
    spans = ", ".join(f"{low}" if low == high else f"{low}-{high}" for low, high in pairs)
    return f"rank{'s' * (len(known) > 1)} {spans}"


def watt_hours(joules: float | None) -> str:
    return "n/a" if joules is None else scaled(round(joules / 3600, 3), "Wh")
