"""Every option, defined once. A flag beats a variable, and a variable beats code."""

import contextlib
import errno
import ipaddress
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ettprobe.durations import seconds_in
from ettprobe.journal import identity, location, patience, spool, urls
from ettprobe.journal.events import Options
from ettprobe.journal.rows import DECLARED_FLOPS, TOKENS
from ettprobe.journal.text import clean
from ettprobe.journal.urls import Url

SLOW_ACTIVITY_SECONDS = 3600.0
_SLOW_ACTIVITIES = ("start", "compile", "save", "eval", "phase")


class SettingsError(ValueError):
    """A bad option. The message is one line for the user."""


class Settings(msgspec.Struct, frozen=True):
    dir: Path  # what this host's processes write to: the run's folder, or its spool
    listen: str = "127.0.0.1:9388"
    peak_flops: float | None = None
    flops: str = "on"
    tokens_per_step: float | None = None
    flops_per_step: float | None = None
    label: str | None = None  # NAME=VALUE pairs, with commas between
    textfile: Path | None = None
    pushgateway: str | None = None
    compile_cache: Path | Url | None = None
    hang_timeout: float | None = None  # 0 for off
    hang_limit: str | None = None  # ACTIVITY=SECONDS pairs, with commas between
    spool: Path | None = None  # the folder that holds spools
    destination: Path | Url | None = None  # where the monitor uploads `dir` to

    @property
    def where(self) -> Path | Url:
        """The run, as the user named it."""
        return self.destination or self.dir

    def value(self, option: "Option") -> Any:
        return self.where if option is DIR else getattr(self, option.name)

    @property
    def name(self) -> str:
        return location.run_name(self.where)

    def as_event(self) -> Options:
        """What of them the report needs."""
        amounts = {TOKENS: self.tokens_per_step, DECLARED_FLOPS: self.flops_per_step}
        per_step = {name: amount for name, amount in amounts.items() if amount}
        labels = dict(pair.split("=", 1) for pair in self.label.split(",")) if self.label else {}
        return Options(time.monotonic(), self.peak_flops, per_step, labels)

    def hang_limits(self) -> dict[str, float]:
        """The seconds that each activity may take without progress. One left out has no limit."""
        if not self.hang_timeout:
            return {}
        limits = dict.fromkeys(_SLOW_ACTIVITIES, max(self.hang_timeout, SLOW_ACTIVITY_SECONDS))
        given = (pair.split("=") for pair in (self.hang_limit or "").split(",") if pair)
        return {"step": self.hang_timeout} | limits | {name: float(text) for name, text in given}

    @property
    def address(self) -> tuple[str, int] | None:
        if self.listen == "off":
            return None
        host, _, port = self.listen.rpartition(":")
        return host.strip("[]"), int(port)

    def environment(self) -> dict[str, str]:
        """The variables that give a child process these settings."""
        values = {option.variable: self.value(option) for option in OPTIONS}
        if self.destination is None:
            del values[SPOOL.variable]  # one that was named too late, by a `track` that joined
        given = {name: value for name, value in values.items() if value is not None}
        return {name: v.full if isinstance(v, Url) else str(v) for name, v in given.items()}


def _place(value: Any) -> Path | Url:
    if not os.fsdecode(value).strip():
        raise ValueError("must name a folder")
    where = urls.parse(value)
    if isinstance(where, Path):
        try:
            return Path(os.path.abspath(os.path.expanduser(where)))
        except FileNotFoundError:
            raise ValueError("must be absolute, as the current folder has been deleted") from None
    urls.check_driver(where)
    return where


def _folder(value: Any) -> Path:
    if not isinstance(urls.parse(value), Path):
        raise ValueError("must be on a mounted file system, not a URL")
    return Path(_place(value))


def _address(value: Any) -> str:
    text = str(value).strip()
    if text.lower() == "off":
        return "off"
    match = re.fullmatch(r"(?:\[(.+)\]|(?:[\w-]{1,63}(?:\.|(?=:)))+):(\d{1,5})", text, re.ASCII)
    with contextlib.suppress(ipaddress.AddressValueError):
        if match and 0 < int(match[2]) < 65536 and ipaddress.IPv6Address(match[1] or "::"):
            return text
    raise ValueError("must be HOST:PORT, such as 127.0.0.1:9388 or [::1]:9388, or off")


def _number(least: float, expected: str) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not least <= number < math.inf:
            raise ValueError(f"must be {expected}")
        return number

    return parse


# Anything lower was meant as TFLOP/s.
_rate = _number(1e6, "a number of FLOP/s, such as 989e12 for 989 TFLOP/s")
_amount = _number(1, "a positive number, such as 524288 or 2.5e15")


def _switch(value: Any) -> str:
    text = {"true": "on", "false": "off"}.get(str(value).lower(), str(value).strip().lower())
    if text not in ("on", "off"):
        raise ValueError("must be on or off")
    return text


def _pairs(value: Any) -> dict[str, str]:
    if isinstance(value, Mapping):
        value = [f"{name}={text}" for name, text in value.items()]
    pairs = [
        pair.partition("=")
        for pair in (value if isinstance(value, str) else ",".join(value)).split(",")
    ]
    return {name.strip(): text.strip() for name, _, text in pairs if (name + text).strip()}


def _labels(value: Any) -> str:
    labels = _pairs(value)
    if not all(
        re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII) and labels[name] for name in labels
    ):
        raise ValueError(
            "must be NAME=VALUE, such as team=vision, with a NAME of letters and digits"
        )
    if len(labels) > 20:
        raise ValueError("must be 20 labels at most")
    return ",".join(f"{name}={clean(text, 100)}" for name, text in labels.items())


def _seconds(value: Any) -> float:
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    with contextlib.suppress(ValueError):
        if 1 <= (seconds := seconds_in(text := str(value)) or float(text)) < 1e9:
            return seconds
    raise ValueError("must be a time of a second or more, such as 90, 90s, 5m or 2h")


def _timeout(value: Any) -> float:
    return 0.0 if str(value).strip().lower() in ("off", "false", "0", "0.0") else _seconds(value)


def _limits(value: Any) -> str:
    names = (*_SLOW_ACTIVITIES, "shutdown")
    pairs = _pairs(value)
    if not pairs.keys() <= set(names):
        raise ValueError(f"must be ACTIVITY=TIME, such as save=10m, for one of {', '.join(names)}")
    return ",".join(f"{name}={_seconds(text)}" for name, text in pairs.items())


def _textfile(value: Any) -> Path:
    path = _folder(value)
    if path.suffix != ".prom":
        raise ValueError("must end in .prom, or node_exporter will not read it")
    return path


def _gateway(value: Any) -> str:
    text = str(value).strip().rstrip("/")
    if not re.fullmatch(r"(https?://)?[^\s/]+(/\S*)?", text) or re.match(r"(?!https?)\w+://", text):
        raise ValueError("must be HOST:PORT or an http(s) URL")
    return text if "://" in text else f"http://{text}"


class Option(NamedTuple):
    name: str
    metavar: str
    parse: Callable[[Any], Any]
    help: str
    repeats: bool = False

    @property
    def variable(self) -> str:
        return f"ETTPROBE_{self.name.upper()}"

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def read(self, value: Any, source: str) -> Any:
        try:
            return self.parse(value)
        except (TypeError, ValueError) as error:
            # The rest of a URL can hold a password.
            shown = re.sub(r"(:\s*/|//|:(?=.*@)).*", r"\1...'", repr(value))
            raise SettingsError(f"{source} {error} (got {shown})") from None


PEAK_FLOPS = Option("peak_flops", "FLOP/S", _rate, "Peak of one rank's device, such as 989e12.")
DIR = Option("dir", "DIR", _place, "The run's folder or URL. Default: ettprobe-runs/<job id>.")
SPOOL = Option("spool", "DIR", _folder, "Record on this local disk, and upload from there.")
LISTEN = Option(
    "listen", "HOST:PORT", _address, "Where /metrics is, or off. Default: 127.0.0.1:9388."
)
COMPILE_CACHE = Option(
    "compile_cache", "URL", _place, "Keep torch.compile's work here, for later starts."
)
OPTIONS = (
    DIR,
    SPOOL,
    LISTEN,
    PEAK_FLOPS,
    Option("flops", "on|off", _switch, "Whether FLOPs are counted. Default: on."),
    Option("tokens_per_step", "N", _amount, "Tokens in each step, over all ranks."),
    Option("flops_per_step", "N", _amount, "Model FLOPs in each step, over all ranks."),
    Option("label", "NAME=VALUE", _labels, "Groups runs in `ettprobe ls`.", repeats=True),
    Option("textfile", "FILE.prom", _textfile, "Also write the metrics here, for node_exporter."),
    Option("pushgateway", "URL", _gateway, "Also push the metrics to this Pushgateway."),
    COMPILE_CACHE,
    Option("hang_timeout", "TIME", _timeout, "End an attempt that completes no step for so long."),
    Option(
        "hang_limit",
        "ACTIVITY=TIME",
        _limits,
        "The same for start, compile, save, eval or phase (1h each), or shutdown (none).",
        repeats=True,
    ),
)


def resolve(
    notify: Callable[[str], None],
    *,
    code: Mapping[str, Any] | None = None,
    flags: Mapping[str, Any] | None = None,
) -> Settings:
    """Settles each option, and tells `notify` of each value that was overruled."""
    values = {}
    for option in OPTIONS:
        offers = [
            (option.flag, flag if (flag := (flags or {}).get(option.name)) != () else None),
            (option.variable, os.environ.get(option.variable) or None),
            (f"track({option.name}=...)", (code or {}).get(option.name)),
        ]
        given = [(source, option.read(raw, source)) for source, raw in offers if raw is not None]
        if given:
            winner, values[option.name] = given[0]
            for source, value in given[1:]:
                if value != values[option.name]:
                    notice = f"{winner} ({values[option.name]}) overrides {source} ({value})"
                    notify(clean(notice, 1000))
    if "dir" not in values:
        values["dir"] = DIR.read(f"ettprobe-runs/{_default_id()}", "the run's folder")
    if "spool" in values or isinstance(values["dir"], Url):
        values |= _spooled(values["dir"], values.get("spool"))
    return Settings(**values)


def _spooled(where: Path | Url, root: Path | None) -> dict[str, Any]:
    if isinstance(where, Url) and where.scheme in ("http", "https", "memory"):
        raise SettingsError(f"cannot record to {where}: use a URL such as s3://bucket/run")
    try:
        root = location.make_private_folder(root).parent
        return {"dir": spool.folder(where, root), "spool": root, "destination": where}
    except OSError as error:
        raise SettingsError(f"cannot spool in {error.filename}: {error.strerror}") from None


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def _default_id() -> str:
    return re.sub(r"[^\w-]", "_", identity.job_id() or new_id())


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def disabled() -> bool:
    return _is_set("ETTPROBE_DISABLE")


def strict() -> bool:
    return _is_set("ETTPROBE_STRICT")


def check_writable(run: Path) -> bool:
    """Refuses a folder that cannot be made or written. False if it does not answer."""
    return patience.answers(lambda: _check_writable(run))


def _check_writable(run: Path) -> None:
    target = location.journal_folder(run)
    folder = next(path for path in (target, *target.parents) if os.path.lexists(path))
    if any(len(os.fsencode(name)) > 255 for name in target.relative_to(folder).parts):
        raise SettingsError(f"cannot record to {run}: {os.strerror(errno.ENAMETOOLONG)}")
    if not folder.is_dir():
        raise SettingsError(f"cannot record to {run}: {folder} is not a folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise SettingsError(f"cannot record to {run}: {folder} is not writable")


def peaks_file() -> Path:
    """Where `ettprobe calibrate` keeps what it measured."""
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(home, "ettprobe", "peaks.json")
