"""Why a job failed, as `ettprobe explain` says it."""

from collections.abc import Iterator

from ettprobe.ledger.report.failures import Explanation, LogLine


def as_text(found: Explanation) -> str:
    return "\n".join(_describe(found))


def _describe(found: Explanation) -> Iterator[str]:
    if found.cause is None:
        yield found.message
    else:
        rank = f"rank {found.rank}" if found.rank is not None else None
        where = " on ".join(filter(None, (rank, found.host)))
        seen = "first seen by" if found.role == "symptom" else "at"
        yield f"Cause: {found.cause}" + f", {seen} {where}" * bool(where)
        if found.role == "symptom":
            yield "This is a symptom: what led to it is not in the log."
        yield f"Can be at fault: {', '.join(found.domains)}"
        yield f"Next: {found.next}"
        yield from _quote("Evidence", found.evidence)
    yield from _quote("Earlier errors, after which the job went on or restarted", found.earlier)


def _quote(title: str, lines: list[LogLine]) -> Iterator[str]:
    if lines:
        yield f"\n{title}:"
    for line in lines:
        yield f"  {line.log}:{line.line} ({line.cause})\n    {line.text}"
