"""The worker's side of the checks made before a run."""

import traceback
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from ..protocol import FactoryRef, Gpu, ProbeReport


def run_probe(request: dict[str, Any]) -> ProbeReport:
    report = ProbeReport(gpus=list(_gpus(request["gpus"])) if request["gpus"] else [])
    for check in request["checks"]:
        factory_ref, answer = FactoryRef(**check["factory_ref"]), None
        try:
            answer = list(factory_ref.load_factory()(factory_ref.load_options()) or ())
        except ValueError as error:
            report.rejection = f"{check['key']}: {error}"
            break
        except Exception:
            traceback.print_exc()  # not the user's mistake; the job will report it in its row
        report.answers.append(answer)
    return report


def import_all(options: dict[str, list[str]]) -> None:
    for name in options["names"]:
        import_module(name)


def _gpus(indices: Sequence[int]) -> Iterator[Gpu]:
    import torch

    from ..models.memory import free_bytes

    for index in indices:
        if torch.cuda.is_available() and index < torch.cuda.device_count():
            card = torch.cuda.get_device_properties(index)
            uuid = str(getattr(card, "uuid", index))  # torch 2.4 has none
            yield Gpu(card.name, int(free_bytes(torch.device("cuda", index))), index, uuid)
