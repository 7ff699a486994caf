"""Graph breaks, recompiles, syncs and refused shapes, as sentences."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from .. import Diagnosis, Incident, Row
from .content import counted, listed, printable

_KINDS: dict[str, Callable[[Row], Sequence[Incident]]] = {
    "graph break": lambda row: (row.diagnosis or Diagnosis()).graph_breaks,
    "recompile": lambda row: (row.diagnosis or Diagnosis()).recompiles,
    "CUDA graphs skipped": lambda row: (row.diagnosis or Diagnosis()).cuda_graph_skips,
    "host-device sync": lambda row: (row.profile and row.profile.syncs) or [],
}


def incidents(rows: Sequence[Row], most: int) -> Iterator[str]:
    """Each once, with all the rows that have it. A row brings up to `most` of a kind."""
    for kind, incidents_of in _KINDS.items():
        found = {row.label: incidents_of(row) for row in rows}
        yield from map(printable, _sentences(kind, found, most))
    for row in rows:
        for name, shape in row.new_shapes.items():
            if shape.reason:
                yield printable(f"{row.label} at {name}: {shape.reason}")


def _sentences(kind: str, found: dict[str, Sequence[Incident]], most: int) -> Iterator[str]:
    sharing: dict[Incident, list[str]] = defaultdict(list)
    for label, each in found.items():
        for incident in dict.fromkeys(each):
            sharing[incident].append(label)
    # The least shared come first: they are what sets a backend apart.
    shown = dict.fromkeys(
        incident
        for each in found.values()
        for incident in sorted(each, key=lambda one: len(sharing[one]))[:most]
    )
    yield from (f"{listed(sharing[one])}: {_sentence(kind, one)}" for one in shown)

    left_out: dict[frozenset[Incident], list[str]] = defaultdict(list)
    for label, each in found.items():
        if rest := frozenset(one for one in each if one not in shown):
            left_out[rest].append(label)
    for rest, labels in left_out.items():
        yield f"{listed(labels)}: {kind} in {counted(len(rest), 'more place')}"


def _sentence(kind: str, incident: Incident) -> str:
    remarks = " (intended)" if incident.intended else ""
    if incident.count > 1:
        remarks += f" ({incident.count} times)"
    place = f" at {incident.source}" if incident.source else ""
    code = f" [{incident.code}]" if incident.code else ""
    return f"{kind}{remarks}{place}{code}: {incident.reason}"
