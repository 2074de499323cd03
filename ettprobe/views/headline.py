"""A Report's main figures as a flat dict, for `ettprobe.metrics()`. An unknown one is left out."""

from ettprobe.ledger.report import Report
from ettprobe.views.phrases import unseen


def figures(report: Report) -> dict[str, float]:
    recent, goodput, hidden = report.recent, report.goodput, unseen(report)
    found = {
        "ett": report.ett,
        "mfu": recent.mfu,
        "flops_per_second": recent.flops_per_second,
        "tokens_per_second": recent.tokens_per_second,
        "samples_per_second": recent.samples_per_second,
        "goodput/infra": goodput.infra,
        "goodput/framework": goodput.framework,
        "goodput/model": goodput.model,
        "goodput/training": goodput.training,
        "wall_seconds": report.wall_seconds,
        "unsaved_seconds": report.unsaved_seconds,
        "time_to_start_seconds": report.time_to_start_seconds,
        "time_to_recover_seconds": next(reversed(report.time_to_recover_seconds), None),
        "steps/kept": report.steps.kept,
        "steps/lost": report.steps.lost,
        "failures": len(report.failures),
        **{f"seconds/{name}": s for name, s in report.seconds.items() if name not in hidden},
    }
    return {name: value for name, value in found.items() if value is not None}
