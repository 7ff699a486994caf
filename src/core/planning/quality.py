"""The prompts, metrics and limits by which a run judges its lossy rows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from ..config.prompts import read_prompts
from ..config.settings import RunSettings
from ..errors import ConfigError, unknown
from ..protocol import Metric, QualityRequest
from ..registry import Registry

_PROMPTS = (
    "a close-up portrait of an old fisherman in a yellow raincoat",
    'a shop front at night with a neon sign that reads "OPEN LATE"',
    "a red fox running through tall grass, with mountains far behind",
)
_HELD_OUT_PROMPTS = (
    "two hands kneading dough on a wooden table, seen from above",
    "a crowded railway platform in the rain, as a watercolour",
    "a glass teapot and three lemons on a white cloth",
    "a snowy owl landing on a fence post at dusk",
)
_MOST_SEARCHED = 8


def quality_request(run: RunSettings, registry: Registry) -> QualityRequest:
    limits = run.quality_limits
    for key, names in (("metrics", run.metrics), ("metric_limits", limits)):
        for name in names:
            if name not in registry.metrics:
                raise ConfigError.at(("run", key), unknown("metric", name, registry.metrics))
    metrics = {
        name: Metric(
            spec.factory,
            spec.higher_is_better,
            limits.get(name),
            spec.limits_for_caches,
            spec.floor,
            spec.medium,
        )
        for name, spec in registry.metrics.items()
        if spec.default or name in run.metrics or name in limits
    }
    prompts = _read(Path(run.prompts)) if run.prompts else _PROMPTS
    return QualityRequest(
        prompts=_enough(prompts),
        metrics=metrics,
        is_asked_for=bool(run.prompts or run.metrics or limits),
    )


def split_for_confirmation(
    run: RunSettings, request: QualityRequest
) -> tuple[QualityRequest, QualityRequest]:
    """For a search, and for its winner. No prompt is in both."""
    own = list(dict.fromkeys(request.prompts)) if run.prompts else []
    count = min(len(own) // 2, _MOST_SEARCHED)
    searched, held_out = own[:count] or _PROMPTS, own[count:] or _HELD_OUT_PROMPTS
    return replace(request, prompts=_enough(searched)), replace(request, prompts=_enough(held_out))


def _enough(prompts: Sequence[str]) -> list[str]:
    """A few are repeated, and each gets a seed of its own."""
    return list(islice(cycle(prompts), max(len(prompts), len(_PROMPTS))))


def _read(file: Path) -> list[str]:
    try:
        return read_prompts(file)
    except ConfigError as error:
        raise ConfigError.at(("run", "prompts"), str(error)) from None
