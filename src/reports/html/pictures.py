"""Each backend's image or video beside eager's, and their difference, small enough to embed."""

import base64
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from itertools import islice, pairwise

from PIL import Image, ImageChops, ImageSequence

from ... import Quality, Row, Run
from ...toolkit.results import file_of
from ..content import PSNR, printable

_GAIN = 8
_LONGEST_SIDE = 384
_MOST_ROWS = 12
_MOST_FRAMES = 1000
_FRAME_MS = 62  # for a file that gives no duration
_VIDEO_PIXELS = 1_500_000
"""Over all frames: a longer video gets smaller frames, and loses none."""
_LOSSLESS_PIXELS = 100_000
_PAGE_VIDEO_BYTES = 5_000_000


@dataclass(frozen=True)
class Triptych:
    title: str
    is_video: bool
    panels: dict[str, str]
    """Data URLs by caption."""


@dataclass(frozen=True)
class _Clip:
    """An image is a clip of one frame."""

    frames: list[Image.Image]
    starts_ms: list[int]
    end_ms: int

    def at(self, ms: int) -> Image.Image:
        return self.frames[bisect_right(self.starts_ms, ms) - 1]

    @cached_property
    def url(self) -> str:
        first, file = self.frames[0], BytesIO()
        pixels = first.width * first.height * len(self.frames)
        scale = min(1, _LONGEST_SIDE / max(first.size), math.sqrt(_VIDEO_PIXELS / pixels))
        size = (max(1, round(first.width * scale)), max(1, round(first.height * scale)))
        small, *rest = (frame.resize(size) for frame in self.frames)
        if rest:
            kind = "webp"
            durations = [end - start for start, end in pairwise([*self.starts_ms, self.end_ms])]
            options = {"lossless": pixels <= _LOSSLESS_PIXELS, "quality": 60, "loop": 0}
            small.save(file, kind, save_all=True, append_images=rest, duration=durations, **options)
        else:
            kind = "png" if size == first.size else "jpeg"
            small.save(file, kind, quality=85)
        return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


class Gallery:
    """The pictures of one page. Once its videos have used their share, rows show still frames."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._video_bytes = 0

    def triptychs(self, rows: Sequence[Row]) -> list[Triptych]:
        eager = next((row for row in rows if row.is_baseline), None)
        eager_image = self._opened(eager.image) if eager else None
        eager_video = self._opened(eager.video) if eager and self._has_room else None
        found = []
        for row in [r for r in rows if (r.image or r.video) and not r.is_baseline][:_MOST_ROWS]:
            if self._has_room and (video := self._opened(row.video)):
                found.append(_triptych(row, eager_video, video, is_video=True))
                self._video_bytes += sum(map(len, found[-1].panels.values()))
            elif image := self._opened(row.image):
                found.append(_triptych(row, eager_image, image, is_video=False))
            if row.quality and (pair := self._opened(row.quality.worst_pair)):
                found.append(_worst_pair(row.label, row.quality, pair.frames[0]))
        return found

    @property
    def _has_room(self) -> bool:
        return self._video_bytes < _PAGE_VIDEO_BYTES

    def _opened(self, relative: str | None) -> _Clip | None:
        """A result can be shared without its images."""
        frames, starts_ms, end_ms = [], [], 0
        try:
            with Image.open(file_of(self._run, relative) or "") as image:
                for frame in islice(ImageSequence.Iterator(image), _MOST_FRAMES):
                    frames.append(frame.convert("RGB"))
                    starts_ms.append(end_ms)
                    end_ms += int(frame.info.get("duration") or _FRAME_MS)
        except (OSError, Image.DecompressionBombError):
            return None
        return _Clip(frames, starts_ms, end_ms) if frames else None


def _triptych(row: Row, eager: _Clip | None, own: _Clip, is_video: bool) -> Triptych:
    panels = {"eager": eager, "this backend": own}
    if eager and eager.frames[0].size == own.frames[0].size:
        panels[f"difference ×{_GAIN}"] = _difference(eager, own)
    likeness = "identical to eager's" if row.image_identical else f"PSNR {PSNR.cell(row)} dB"
    title = printable(row.label) + (f": {likeness}" if PSNR.cell(row) else "")
    title += " (still frames)" if row.video and not is_video else ""
    return Triptych(title, is_video, {name: clip.url for name, clip in panels.items() if clip})


def _worst_pair(label: str, quality: Quality, pair: Image.Image) -> Triptych:
    half = pair.width // 2
    eager, own = (_Clip([pair.crop((x, 0, x + half, pair.height))], [0], 1) for x in (0, half))
    panels = {"eager": eager, "this backend": own, f"difference ×{_GAIN}": _difference(eager, own)}
    prompt = f", “{quality.worst_prompt}”" if quality.worst_prompt else ""
    title = f"{label}: the worst of {quality.samples}, with seed {quality.worst_seed}{prompt}"
    return Triptych(printable(title), False, {name: clip.url for name, clip in panels.items()})


def _difference(first: _Clip, second: _Clip) -> _Clip:
    """By time and not by number, since WebP merges frames that repeat."""
    starts_ms = sorted({*first.starts_ms, *second.starts_ms})
    frames = [
        ImageChops.difference(first.at(ms), second.at(ms)).point(lambda v: min(255, v * _GAIN))
        for ms in starts_ms
    ]
    return _Clip(frames, starts_ms, max(first.end_ms, second.end_ms))
