"""Hosts as a table."""

from collections.abc import Iterator

from ettprobe.diagnosis.hosts import Host, Hosts, node_name
from ettprobe.journal.text import plain
from ettprobe.views.fleet import aligned, wrapped
from ettprobe.words import counted

CLEARED_SHOWN = 5
_HEADS = ["HOST", "VERDICT", "HOURS", "FAILS", "EXPECTED", "SLOW", "EXPECTED", "P"]


def as_table(hosts: Hosts, width: int) -> str:
    suspects = [host for host in hosts.hosts if host.suspect]
    cleared = [h for h in hosts.hosts if not h.suspect and (h.failures or h.straggles)]
    rows = [_row(host) for host in suspects + cleared[:CLEARED_SHOWN]]
    lines = [*aligned([_HEADS, *rows], width), ""] if rows else []
    lines += (line for note in _notes(hosts, suspects) for line in wrapped(note, width))
    if hosts.exclude:  # never wrapped, as it is there to be pasted
        lines += ["", f"--exclude={','.join(hosts.exclude)}"]
    return "\n".join(lines)


def _row(host: Host) -> list[str]:
    return [
        host.host,
        "suspect" if host.suspect else "chance",
        f"{host.hours:,.1f}",
        *(f"{host.failures:,}", f"{host.expected_failures:.1f}"),
        *(f"{host.straggles:,}", f"{host.expected_straggles:.1f}"),
        f"{min(host.failure_p, host.straggle_p):.1g}",
    ]


def _notes(hosts: Hosts, suspects: list[Host]) -> Iterator[str]:
    yield (
        f"{counted(len(hosts.hosts), 'host')} in {counted(hosts.runs, 'run')}, with"
        f" {counted(hosts.failures, 'failure')} that a host can have caused"
        f" and {hosts.other_failures:,} others."
    )
    if not suspects:
        yield "No host fails or straggles more than chance allows."
        return
    yield f"{counted(len(suspects), 'host')} beyond chance (P at most {hosts.threshold:.1g})."
    for host in suspects:
        if host.causes:
            causes = ", ".join(f"{count} {cause}" for cause, count in sorted(host.causes.items()))
            yield f"{plain(host.host)}: {causes}."
        if node_name(host.host) is None:
            yield f"{plain(host.host)} is no name of a Slurm node, so the list leaves it out."
