"""The one thing to say of a run."""

from ettprobe.diagnosis.advice.pauses import LEAST_STALL
from ettprobe.ledger.report import Report
from ettprobe.ledger.report.advice import Verdict
from ettprobe.words import counted, duration, first_line, percent

COSTLY_FAILURES, SHORT, LARGE = 0.1, 0.2, 0.2  # shares of the wall time
LEAST_LARGE = 30.0  # seconds
_ONCE = ("launch", "init", "compile", "shutdown")


def verdict(report: Report) -> Verdict:
    hang = next((hang for hang in report.hangs if hang.ongoing), None)
    if hang is not None and report.state == "running":
        return Verdict(
            False,
            f"Stuck for {duration(hang.seconds)}",
            f"No step has ended in that time: {hang.summary}.",
            "Look at where the ranks stand. `ettprobe run --hang-timeout` ends a stuck attempt.",
        )
    if report.state == "failed" and report.failures:
        return _failed(report)
    if report.findings:
        return _improvable(report)
    if report.ett is None:
        why = "No step has been seen, so the time cannot be judged."
        if report.state == "running":
            return Verdict(True, "Not training yet", why, "Look again once it trains.")
        remedy = report.coverage["steps"].remedy or ""
        return Verdict(False, "No training was seen", why, _sentence(remedy.rpartition("; ")[2]))
    return _without_findings(report)


def _failed(report: Report) -> Verdict:
    failure = report.failures[-1]
    where = "" if failure.rank is None else f" on rank {failure.rank}"
    where += f" ({failure.host})" if failure.host else ""
    message = first_line(failure.message)
    kept = f"{counted(report.steps.kept or 0, 'step')} kept, {report.steps.lost or 0:,} lost."
    return Verdict(
        False,
        f"Failed: {failure.cause}{where}",
        f"{_sentence(message)} {kept}".strip(),
        failure.next or "Fix the cause, then start the job again.",
    )


def _improvable(report: Report) -> Verdict:
    top, count = report.findings[0], len(report.findings)
    saving = sum(finding.saves_seconds for finding in report.findings)
    changes = f"{count} changes" if count > 1 else "One change"
    ett = "" if report.ett is None else f"ETT {percent(report.ett)}. "
    return Verdict(
        False,
        ett + top.title,
        f"{changes} would save about {duration(saving)} of {duration(report.wall_seconds)}"
        + (f", the first of them {duration(top.saves_seconds)}." if count > 1 else "."),
        top.next.partition("\n")[0],
    )


def _without_findings(report: Report) -> Verdict:
    ett, wall = f"ETT {percent(report.ett)}.", report.wall_seconds
    cost = min(sum(failure.cost_seconds for failure in report.failures), wall)
    failures = f"{counted(len(report.failures), 'failure')} cost"
    if cost > COSTLY_FAILURES * wall:
        worst = max(report.failures, key=lambda failure: failure.cost_seconds)
        return Verdict(
            False,
            f"{ett} {failures} {percent(cost / wall)} of the run",
            f"The costliest, {worst.cause}, took {duration(worst.cost_seconds)}, of which the"
            f" restart {duration(worst.bill.restart)}.",
            worst.next or "Find its cause.",
        )
    losses = {name: s for name, s in report.seconds.items() if name not in ("productive", *_ONCE)}
    if (large := _large_loss(report, losses)) is not None:
        return large
    once = losses["starting and stopping"] = sum(report.seconds[name] for name in _ONCE)
    largest = max(losses, key=losses.__getitem__)
    why = f"Its largest loss is {largest}, {duration(losses[largest])}."
    why += f" {failures} {duration(cost)}." * bool(report.failures)
    state = "Healthy, and short beside its start-up" if once > SHORT * wall else "Healthy"
    return Verdict(True, f"{ett} {state}", why, "Nothing is worth changing.")


def _large_loss(report: Report, losses: dict[str, float]) -> Verdict | None:
    """One for which no rule has a change is still no health."""
    name = max(losses, key=losses.__getitem__)
    share, stuck = losses[name] / (report.wall_seconds or 1), name == "stall"
    if share <= LARGE or losses[name] < (LEAST_STALL if stuck else LEAST_LARGE):
        return None
    change = "`ettprobe.phase(name)` times its parts."
    if stuck and report.state == "running":
        change = "If its training is over, end the job: it still holds its devices."
    return Verdict(
        False,
        f"ETT {percent(report.ett)}. {percent(share)} of the run is {name}",
        f"That is {duration(losses[name])}, and no finding explains it.",
        change,
    )


def _sentence(text: str) -> str:
    return text and text[0].upper() + text[1:] + "." * (not text.endswith("."))
