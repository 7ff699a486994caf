"""Why a backend is slow: graph breaks, recompiles and skipped CUDA graphs, from torch's logs."""

import linecache
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ..models.torch_private import compiler_activity, listen_to_compilers
from ..results.figures import Diagnosis, Incident

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_BREAK_PLACE = re.compile(r"in user code at (.+):(\d+)")
_RECOMPILED = re.compile(r"Recompiling function (\S+) in (.+):(\d+)")
_GUARD = re.compile(
    r"^\s*- (?:\d+/\d+(?:_\d+)?: )?(.+?)(?:\s{2,}# .*?(\S+\.py):(\d+) in .*)?$", re.M
)
_KEPT_OUT = re.compile(r"(compiler|_dynamo)\.disable\(\)")
_ANOTHER_BLOCK = re.compile(
    r"forward: (tensor '.+' (size|stride) mismatch|KeyError on self\.|___check_type_id\(self|"
    r"\S+ == (True|False)|.+ is (not )?None)"
)
_LONGEST_REASON = 300


class CompilerLog:
    """Listens from its creation on. Only compiling writes to these logs, so timing is untouched."""

    def __init__(self, is_in_first_call: Callable[[], bool]) -> None:
        self._messages: list[tuple[str, str]] = []
        self._before, self._is_in_first_call = compiler_activity(), is_in_first_call
        listen_to_compilers(self._hear)

    def diagnose(self) -> Diagnosis:
        now = compiler_activity()
        skips = [_skip(message) for message in self._about("cuda_graphs") if "skipping" in message]
        unexplained = now.cuda_graph_skips - self._before.cuda_graph_skips - len(skips)
        skips += [
            Incident(reason="Inductor logged no reason; it gives none on a CPU")
        ] * unexplained
        # Dynamo meets a break again in each caller and each recompile, so its count says nothing.
        breaks = (_graph_break(message) for message in self._about("graph_breaks"))
        return Diagnosis(
            graphs=now.graphs - self._before.graphs,
            graph_breaks=[replace(incident, count=1) for incident in tallied(breaks)],
            recompiles=tallied(map(_recompile, self._about("recompiles"))),
            cuda_graph_skips=tallied(skips),
        )

    def _hear(self, topic: str, message: str) -> None:
        """A regional compiler always needs a graph for each kind of block, and of its input."""
        is_inherent = topic == "recompiles" and self._is_in_first_call()
        if not (is_inherent and _ANOTHER_BLOCK.match(_recompile(message).reason)):
            self._messages.append((topic, message))

    def _about(self, topic: str) -> Iterator[str]:
        return (message for about, message in self._messages if about == topic)


def strict_fault(diagnosis: Diagnosis) -> str | None:
    """The first thing that `--strict` does not allow."""
    kinds = {
        "a graph break": [found for found in diagnosis.graph_breaks if not found.intended],
        "a recompile": diagnosis.recompiles,
        "skipped CUDA graphs": diagnosis.cuda_graph_skips,
        "a target that ran eagerly": [Incident(reason=name) for name in diagnosis.eager_targets],
    }
    for kind, incidents in kinds.items():
        if incidents:
            place = f" at {incidents[0].source}" if incidents[0].source else ""
            return f"--strict forbids {kind}{place}: {incidents[0].reason}"
    return None


def incident_at(reason: str, file: str | None, line: str | int = 0) -> Incident:
    reason = re.sub(r" at 0x[0-9a-f]+", "", " ".join(reason.split()))[:_LONGEST_REASON]
    if not file:
        return Incident(reason=reason)
    source = f"{file.rpartition('-packages/')[2]}:{line}"
    code = linecache.getline(file, int(line)).strip()
    return Incident(reason=reason, source=source, code=code or None)


def tallied(incidents: Iterable[Incident]) -> list[Incident]:
    return [replace(incident, count=count) for incident, count in Counter(incidents).items()]


def _graph_break(message: str) -> Incident:
    # The kind of break is the line above its explanation. Before torch 2.7 there was neither.
    described = re.search(r"^(?:Graph Break Reason: )?(.+)\n\s+Explanation: (.+)", message, re.M)
    reason = ": ".join(described.groups()) if described else message.partition("\n")[0]
    places = _BREAK_PLACE.findall(message)[:1] or _FRAME.findall(message)[-1:] or [(None, 0)]
    return replace(incident_at(reason, *places[0]), intended=bool(_KEPT_OUT.search(reason)))


def _recompile(message: str) -> Incident:
    """The first failed guard that another kind of block does not explain, or else the first."""
    function = _RECOMPILED.search(message)
    # It lists one failed guard for each earlier graph.
    parts = re.split(r"\n(?=\s*- \d+/\d+)", message)
    guards = [guard for part in parts if (guard := _GUARD.search(part))]
    if not function or not guards:
        return incident_at(message, None)
    found = [_failed_guard(guard, *function.groups()) for guard in guards]
    return next((each for each in found if not _ANOTHER_BLOCK.match(each.reason)), found[0])


def _failed_guard(guard: re.Match[str], name: str, file: str, line: str) -> Incident:
    """At the line that it came from, or else at the function."""
    if frames := _FRAME.findall(guard.string[guard.end() :]):
        file, line = frames[-1]
    elif guard[2]:
        file, line = file if file.endswith(guard[2]) else guard[2], guard[3]
    name = re.sub(r"torch_dynamo_resume_in_(.+)_at_\d+", r"\1", name)
    return incident_at(f"{name}: {guard[1]}", file, line)


def _skip(message: str) -> Incident:
    reason = re.sub(r"skipping cudagraphs due to |\. Found from.*", "", message, flags=re.S)
    return incident_at(reason, *(_FRAME.findall(message)[-1:] or [(None, 0)])[0])
