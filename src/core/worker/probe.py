"""The worker's side of the checks made before a run."""

import traceback
from importlib import import_module
from typing import Any

from ..protocol import Gpu, ProbeReport, Recipe


def run_probe(request: dict[str, Any]) -> ProbeReport:
    report = ProbeReport(gpu=None if request["device"] == "cpu" else _gpu(request["device"]))
    for key, fields in request["checks"].items():
        recipe = Recipe(**fields)
        try:
            answer = recipe.load_factory()(recipe.load_options())
            report.answers[key] = None if answer is None else list(answer)
        except ValueError as error:
            report.rejections[key] = str(error)
        except Exception:
            traceback.print_exc()  # not the user's mistake; the job will report it in its row
    return report


def import_all(options: dict[str, list[str]]) -> None:
    for name in options["names"]:
        import_module(name)


def _gpu(name: str) -> Gpu | None:
    import torch

    index = torch.device(name).index or 0
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        return None
    return Gpu(torch.cuda.get_device_name(index), torch.cuda.mem_get_info(index)[0])
