"""The pictures and sound of a generation: keep them, save them, and see what is plainly broken."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import torch
from torch import Tensor

from ..contract.specs import Medium
from ..contract.workload import Workload
from ..models.tensors import named_leaves
from ..protocol import IMAGE_FILE, VIDEO_FILE

if TYPE_CHECKING:
    from PIL.Image import Image

NOT_FINITE = "its result has NaN or infinity"

_VIDEO_SIDE = 384
_FRAME_MS = 62
# The range of a frame's levels. Between the two, rounding could decide.
_BLANK_LEVELS, _VISIBLE_LEVELS = 2, 8
_SILENT_SHARE = 1e-3


@dataclass(kw_only=True)
class Media:
    image: Image | None
    """To show. Of a video, a few frames."""
    pixels: Tensor | None
    """`[frames, height, width, 3]` in bytes, with the batch side by side."""
    sound: Tensor | None
    """`[clips, channels, samples]`"""
    across: int
    is_finite: bool
    """The rest cannot show it: NaN becomes black, or silence."""

    @classmethod
    def of(cls, workload: Workload, output: Any) -> Media:
        image, sound = workload.image(output), workload.sound(output)
        frames = workload.frames(output) or ([image] if image else [])
        finite = is_finite([output, sound])
        if sound is not None:
            sound = sound.detach().to("cpu", torch.float32).nan_to_num(0, 0, 0)
        return cls(
            image=image,
            pixels=pixels(frames) if frames else None,
            sound=sound,
            across=workload.pictures_across,
            is_finite=finite,
        )

    @classmethod
    def load(cls, file: Path) -> Media:
        media: Media = pickle.loads(file.read_bytes())  # this run wrote it
        return media

    def store(self, file: Path) -> None:
        """Pictures wait on disk, or they would count as the backend's memory."""
        partial = file.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(self))
        partial.replace(file)

    @property
    def kinds(self) -> list[Medium]:
        return [medium for medium in get_args(Medium) if self.singly(medium)]

    def singly(self, medium: Medium) -> Sequence[Tensor]:
        """Each clip of sound, or the frames of each picture or video of the batch."""
        if medium == "sound":
            return () if self.sound is None else self.sound.unbind()
        return () if self.pixels is None else self.pixels.chunk(self.across, dim=2)

    def has_size_of(self, other: Media) -> bool:
        return self._sizes == other._sizes

    def defects(self, original: Media) -> Iterator[str]:
        """What no tolerance excuses."""
        if not self.is_finite:
            yield NOT_FINITE if original.is_finite else f"{NOT_FINITE}, as eager's has"
        if not self.has_size_of(original):
            yield "its result has another size than eager's"
            return
        for own, eager in zip(self.singly("pictures"), original.singly("pictures"), strict=True):
            for number, frame in enumerate(own):
                if _contrast(frame) <= _BLANK_LEVELS and _contrast(eager[number]) > _VISIBLE_LEVELS:
                    what = f"frame {number + 1} of its video" if len(own) > 1 else "its picture"
                    yield f"{what} is blank, unlike eager's"
        for own, eager in zip(self.singly("sound"), original.singly("sound"), strict=True):
            if (_swing(own) < _SILENT_SHARE * _swing(eager)).any():
                yield "its sound is silent, unlike eager's"

    def likeness_db(self, original: Media) -> float:
        """The PSNR of its pictures or the SNR of its waveform, whichever is lower."""
        if not (self.is_finite and self.has_size_of(original)):
            return 0
        found = [math.inf]
        if self.pixels is not None and original.pixels is not None:
            found.append(psnr_db(self.pixels, original.pixels))
        if (
            self.sound is not None
            and original.sound is not None
            and self.sound.dist(original.sound)
        ):
            found.append(
                20 * (original.sound.norm() / self.sound.dist(original.sound)).log10().item()
            )
        return min(found)

    def save_pictures(self, folder: Path) -> None:
        if self.image:
            self.image.save(folder / IMAGE_FILE, compress_level=1)
        if self.pixels is not None and len(self.pixels) > 1:
            first, *rest = frames = [_picture(frame) for frame in self.pixels]
            for frame in frames:
                frame.thumbnail((_VIDEO_SIDE, _VIDEO_SIDE))
            # Lossless, since the report shows differences; `quality` is then the effort.
            encoding = {"lossless": True, "quality": 0, "method": 0, "duration": _FRAME_MS}
            first.save(folder / VIDEO_FILE, "webp", save_all=True, append_images=rest, **encoding)

    @property
    def _sizes(self) -> list[torch.Size | None]:
        return [None if each is None else each.shape for each in (self.pixels, self.sound)]


def files_of_timed(first: Path) -> list[Path]:
    """For the first timed generations, whose requests are the same in every row."""
    return [first, *(first.with_name(f"{first.name}-{number}") for number in (2, 3))]


def is_finite(tree: Any) -> bool:
    """Of its tensors and arrays."""
    arrays = (leaf for leaf in named_leaves(tree).values() if hasattr(leaf, "dtype"))
    floats = (each for each in arrays if "float" in str(each.dtype) and 0 not in each.shape)
    return all(math.isfinite(each.min()) and math.isfinite(each.max()) for each in floats)


def pixels(pictures: Sequence[Image]) -> Tensor:
    data = bytearray().join(picture.convert("RGB").tobytes() for picture in pictures)
    return torch.frombuffer(data, dtype=torch.uint8).view(len(pictures), pictures[0].height, -1, 3)


def psnr_db(frames: Tensor, originals: Tensor) -> float:
    """Infinite for identical pixels."""
    pairs = zip(frames, originals, strict=True)
    mean_square = sum((a.float() - b).square().mean().item() for a, b in pairs) / len(frames)
    return 10 * math.log10(255**2 / mean_square) if mean_square else math.inf


def save_pair(originals: Tensor, frames: Tensor, file: Path) -> None:
    """Side by side. Of a video, the frame that differs most."""
    pairs = zip(originals, frames, strict=True)
    worst = max(pairs, key=lambda pair: pair[0].float().dist(pair[1].float()).item())
    _picture(torch.cat(worst, dim=1)).save(file, compress_level=1)


def _picture(frame: Tensor) -> Image:
    from PIL import Image

    return Image.fromarray(frame.numpy())


def _contrast(frame: Tensor) -> int:
    """The widest range of any colour. Rows are reduced first, which is many times quicker."""
    return int((frame.amax(0).amax(0) - frame.amin(0).amin(0)).max())


def _swing(clip: Tensor) -> Tensor:
    return clip.amax(-1) - clip.amin(-1)
