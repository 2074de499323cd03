"""`torch.compile`: recompiles, autotuning, and the same compile at every restart."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from ettprobe.diagnosis.advice.case import (
    AUTOTUNE,
    LEAST_ONCE,
    RECOMPILE,
    Advice,
    Case,
    Pots,
    is_recompile,
    part,
    total,
)
from ettprobe.journal.events import Autotune, Compile
from ettprobe.words import counted, duration

VARIABLE = "TORCH_COMPILE_DYNAMIC_SOURCES"
CACHE = "`ettprobe run --compile-cache URL`"
DYNAMIC_COST = 0.1  # at the least, how much longer a compile takes with dynamic shapes
CACHED_SHARE = 0.8  # of the compiler's time after tracing
UNKNOWN_SHARE = 0.5
LEAST_REPEATS = 3  # fewer recompiles of one function may be variants that the job needs
NAMED_KERNELS = 3
# Most loaders end an epoch with a short batch, which costs one recompile by design.
LEAST_EPOCH_STEPS, LONG_RECOMPILE = 4, 60.0

_SIZE = re.compile(r"(?:size|stride) mismatch|\S == -?\d+(?![\d.e])")
# Dynamo never treats a size of 0 or 1 as dynamic.
_ONE = re.compile(r"size mismatch.*(?:expected|actual) [01]\b|\b2 <= ")
_BATCH = re.compile(r"size mismatch at index 0\. expected (\d+), actual (\d+)")
_MODE = re.compile(r"grad_mode|requires_grad|\btraining\b|dispatch key set|autocast")


def recompiles(case: Case) -> Iterator[Advice]:
    pots = case.pots("compile", RECOMPILE)
    if total(pots) < case.least:
        return
    sized: list[Compile] = []
    others: list[Compile] = []
    saving = 0.0
    for frame in _frames(case):
        by_size, by_other = _sort_out([e for e in frame if is_recompile(e) and not e.backward])
        ids = {event.id for event in by_size + by_other}
        seconds = sum(event.seconds for event in frame if event.id in ids)
        saving += seconds
        if by_size:  # the one compile that is left becomes a dynamic one
            each, first = seconds / len(ids), sum(e.seconds for e in frame if not is_recompile(e))
            saving -= max(DYNAMIC_COST * each, each - first if first else 0.0)
        sized, others = sized + by_size, others + by_other
    if not (events := sized + others):
        return
    worst = max(events, key=lambda event: event.seconds)
    reason = _guard(worst) or "no reason given"
    evidence: dict[str, float | str] = {"recompiles": len(events), "reason": reason}
    changes = []
    if sized:
        value = evidence[VARIABLE] = dynamic_sources(name for one in sized for name in one.changed)
        what = "size" if all("mismatch" in _guard(one) for one in sized) else "value"
        changes.append(f"Set {VARIABLE}={_quoted(value)}, so that one compile serves every {what}.")
    changes += dict.fromkeys(map(_remedy, others))
    yield Advice(
        "recompiles",
        "Stop the recompiles",
        f"{counted(len(events), 'recompile')} could be avoided."
        f" {'The costliest' if len(events) > 1 else 'It'} was of {_function(worst)}: {reason}.",
        "\n".join(changes),
        part(pots, saving),
        evidence,
    )


def _guard(event: Compile) -> str:
    """What failed, without the compile's id and the place in the code."""
    return re.sub(r"^\d+/\d+: ", "", event.reason or "").partition("  #")[0].strip()


def _function(event: Compile) -> str:
    # Dynamo wraps a module of torch's own, such as a Sequential, in `inner`.
    return "the model" if event.function in (None, "inner") else f"`{event.function}`"


def _frames(case: Case) -> Iterator[list[Compile]]:
    """The compiles of each function in each attempt."""
    for attempt in case.attempts:
        frames: dict[str, list[Compile]] = defaultdict(list)
        for event in case.events(Compile, attempt):
            frames[event.id.partition("/")[0]].append(event)
        yield from frames.values()


def _sort_out(frame: list[Compile]) -> tuple[list[Compile], list[Compile]]:
    """Those that dynamic sources end, and those that another change does."""
    frame = [event for event in frame if not _MODE.search(_guard(event))]
    if len(frame) < LEAST_REPEATS and all(map(_is_last_batch, frame)):  # of training, and of eval
        return [], []
    ones = [event for event in frame if _ONE.search(_guard(event))]
    rest = [event for event in frame if not _ONE.search(_guard(event))]
    sizes = [event for event in rest if _SIZE.search(_guard(event))]
    # A recompile for a size that was dynamic already shows that the code needs its value.
    if all(event.changed for event in sizes):
        rest = [event for event in rest if not _SIZE.search(_guard(event))]
    else:
        sizes = []
    return sizes, ones + (rest if len(rest) >= LEAST_REPEATS else [])


def _is_last_batch(event: Compile) -> bool:
    sizes = _BATCH.search(_guard(event))
    smaller = sizes is not None and int(sizes[2]) < int(sizes[1])
    return smaller and event.steps >= LEAST_EPOCH_STEPS and event.seconds < LONG_RECOMPILE


def _remedy(event: Compile) -> str:
    reason = _guard(event)
    if _ONE.search(reason):
        return "Avoid sizes of 0 and 1, which are never dynamic: pad, or pass `drop_last=True`."
    if "size" in reason or "len(" in reason:
        return "Pad the inputs to a few fixed sizes: the compiled code needs their exact values."
    return (
        f"Pass the value that keeps changing in {_function(event)} as a tensor, or use it outside"
        " the compiled code. TORCH_LOGS=recompiles shows each failed guard."
    )


def dynamic_sources(names: Iterable[str]) -> str:
    """Torch drops spaces, splits at commas, and also compiles each entry as a regex."""

    def entry(name: str) -> str:
        if re.fullmatch(r"(?:[\w.]|\[[\w'.]+\])+", name):
            return name
        return "".join(re.escape(c) if c.isprintable() and c not in ", " else "." for c in name)

    return ",".join(sorted(set(map(entry, names))))


def _quoted(value: str) -> str:
    """Sources are full of single quotes, so double ones read better where they are safe."""
    return shlex.quote(value) if re.search(r'["$`!]|\\\\|\\$', value) else f'"{value}"'


def autotuning(case: Case) -> Iterator[Advice]:
    pots = case.pots("compile", AUTOTUNE)
    if max(pots.values(), default=0.0) < LEAST_ONCE:
        return
    kernels: Counter[str] = Counter()
    for attempt in case.attempts:
        for event in case.events(Autotune, attempt):
            kernels[event.kernel] += event.seconds  # type: ignore[assignment]
    costliest = [item for item in kernels.most_common() if item[0] != "other kernels"]
    costliest = costliest[:NAMED_KERNELS]
    named = ", ".join(f"{kernel} ({duration(seconds)})" for kernel, seconds in costliest)
    yield Advice(
        "autotuning",
        "Autotune once, not at every start",
        f"Autotuning took {duration(total(pots))}. The costliest: {named}.",
        f"Keep the results with {CACHE}, so that no later start tunes again.\n"
        "Or fix the best configs of those kernels in code, or compile without `max-autotune`.",
        pots,
        {kernel: float(seconds) for kernel, seconds in costliest},
        # The first start still tunes, unless an earlier run has filled the cache.
        (total(pots) - next(iter(pots.values())), total(pots)),
    )


def repeated(case: Case) -> Iterator[Advice]:
    pots = case.pots("compile", None)
    if len(pots) < 2:
        return
    (first, cold), *later = pots.items()
    cold_backend, was_cached = _backend_work(case, first.attempt)
    takes: Pots = {}
    cacheable = False
    for pot, seconds in later:
        backend, cached = _backend_work(case, pot.attempt)
        # A hit can still build its C++ anew, so the time counts as well.
        if cached and (was_cached or backend < cold_backend / 2):
            continue
        saving = UNKNOWN_SHARE * seconds if cached is None else CACHED_SHARE * backend
        if saving >= LEAST_ONCE / 2:
            takes[pot] = min(saving, seconds)
            cacheable |= cached is not None
    if not takes:
        return
    spent = sum(pots[pot] for pot in takes)
    change = f"Launch with {CACHE}, with a URL that every host can read."
    if not cacheable:
        change = (
            "Compile the model's repeated block, not the whole model. With the Inductor backend,"
            f" launch with {CACHE}: no other backend's work is cached."
        )
    yield Advice(
        "repeated_compile",
        "Keep the compile cache across restarts",
        f"{counted(len(takes), 'restart')} spent {duration(spent)} compiling what the first"
        f" attempt had compiled in {duration(cold)}.",
        change,
        takes,
        {"restarts": len(takes), "first_compile_seconds": cold, "repeated_seconds": spent},
        None if cacheable else (0.0, spent),
    )


def _backend_work(case: Case, index: int) -> tuple[float, bool | None]:
    """Of an attempt's first compiles: the seconds after tracing, and whether all were cached."""
    events = [one for one in case.events(Compile, case.attempts[index]) if not is_recompile(one)]
    asked = [event.cached for event in events if event.cached is not None]
    return sum(event.backend_seconds or 0.0 for event in events), all(asked) if asked else None
