"""Each backend's image beside eager's, and their difference, small enough to embed."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO

from PIL import Image, ImageChops

from ...core.results.model import Row, Run
from ...core.results.store import file_of
from ..content import PSNR, printable

_GAIN = 8
_LONGEST_SIDE = 384
_MOST_ROWS = 12


@dataclass(frozen=True)
class Triptych:
    title: str
    panels: dict[str, str]
    """Data URLs by caption."""


def triptychs(run: Run, rows: Sequence[Row]) -> list[Triptych]:
    eager = next((_opened(run, row) for row in rows if row.is_baseline), None)
    found = []
    for row in [row for row in rows if row.image and not row.is_baseline][:_MOST_ROWS]:
        if (image := _opened(run, row)) is None:
            continue
        panels = {"eager": eager, "this backend": image}
        if eager and eager.size == image.size:
            difference = ImageChops.difference(image, eager)
            panels[f"difference ×{_GAIN}"] = difference.point(lambda v: min(255, v * _GAIN))
        likeness = "identical to eager's" if row.image_identical else f"PSNR {PSNR.cell(row)} dB"
        title = printable(row.label) + f": {likeness}" * bool(PSNR.cell(row))
        found.append(Triptych(title, {name: _url(each) for name, each in panels.items() if each}))
    return found


def _opened(run: Run, row: Row) -> Image.Image | None:
    """A result can be shared without its images."""
    try:
        with Image.open(file_of(run, row.image) or "") as image:
            return image.convert("RGB")
    except (OSError, Image.DecompressionBombError):
        return None


def _url(image: Image.Image) -> str:
    small, file = image.copy(), BytesIO()
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    kind = "png" if small.size == image.size else "jpeg"
    small.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
