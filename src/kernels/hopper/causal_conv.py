"""A persistent causal 3x3x3 convolution, with the bias, residual, norm and SiLU that follow it.

A tile is a few lines of 64 pixels, with all their outputs. A line of inputs is loaded once for the
three lines that read it. TMA reads zeros past an edge, which is the padding.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..channel_norm import SMALLEST_LENGTH
from ..launching import launch
from ..tiles import packed
from . import programs_on
from .epilogues import by_row, sector_layout, silu
from .pipeline import Ring, async_load, barriers, make_tma_descriptor, mma_layout

_TILES = {3: (4, (16, None)), 96: (4, (64, 32)), 192: (2, (128, 64))}
"""By outputs: a warpgroup's lines, and the powers of two that the outputs are split into."""
_PIXELS = gl.constexpr(64)
_DEPTH = gl.constexpr(32)
_GROUPS = gl.constexpr(2)
_STAGES = gl.constexpr(3)


class _Size(NamedTuple):
    tiles: gl.tensor
    frames: gl.tensor
    height: gl.tensor
    width: gl.tensor
    inputs: gl.tensor
    known: gl.tensor
    """How many frames the past has."""


class _Video(NamedTuple):
    """One with no pixels is left out, so that one binary serves every layer of a width."""

    pointer: gl.tensor
    pixels_a_sample: gl.tensor


class _Epilogue(NamedTuple):
    bias: gl.tensor
    gain: gl.tensor
    residual: _Video
    total: _Video
    activated: _Video


def convolve(
    x: Tensor,
    past: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    gain: Tensor | None,
    videos: tuple[Tensor | None, ...],
) -> None:
    """`videos` are the residual, the total and its activation. Channels are the last dimension."""
    (batch, frames, height, width, inputs), outputs = x.shape, len(weight)
    lines, widths = _TILES[outputs]
    tiles = batch * frames * -(-height // (_GROUPS.value * lines)) * -(-width // _PIXELS.value)
    sources = (x, x if past is None else past)
    launch(
        _causal_conv,
        (min(programs_on(x.device), tiles),),
        *(make_tma_descriptor(each, _PIXELS.value, _DEPTH.value) for each in sources),
        *(each and make_tma_descriptor(weight.flatten(1), each, _DEPTH.value) for each in widths),
        packed(bias),
        packed(bias if gain is None else gain),
        tuple(x if each is None else each for each in videos),
        *(0 if each is None else max(each.stride(0) // outputs, 1) for each in videos),
        *_Size(tiles, frames, height, width, inputs, 0 if past is None else past.shape[1]),
        OUTPUTS=outputs,
        LINES=lines,
        num_warps=4,
        maxnreg=168,
    )


@gluon.jit(do_not_specialize=[*_Size._fields, "of_residual", "of_total", "of_activated"])
def _causal_conv(
    x: tma.tensor_descriptor,
    past: tma.tensor_descriptor,
    wide: tma.tensor_descriptor,
    narrow: tma.tensor_descriptor,
    bias: gl.tensor,
    gain: gl.tensor,
    videos: gl.tuple,
    of_residual: gl.tensor,
    of_total: gl.tensor,
    of_activated: gl.tensor,
    tiles: gl.tensor,
    frames: gl.tensor,
    height: gl.tensor,
    width: gl.tensor,
    inputs: gl.tensor,
    known: gl.tensor,
    OUTPUTS: gl.constexpr,
    LINES: gl.constexpr,
) -> None:
    size = _Size(tiles, frames, height, width, inputs, known)
    residual, total = _Video(videos[0], of_residual), _Video(videos[1], of_total)
    epilogue = _Epilogue(bias, gain, residual, total, _Video(videos[2], of_activated))
    ring = Ring(_buffers(x, _GROUPS * LINES + 2), barriers(_STAGES, 1), barriers(_STAGES, _GROUPS))
    weights = (wide,) if narrow is None else (wide, narrow)
    taps = [_buffers(each, 3) for each in weights]  # on the ring's barriers
    gl.warp_specialize(
        [
            (_consume, (ring, taps, size, epilogue, OUTPUTS, LINES, gl.constexpr(0))),
            (_consume, (ring, taps, size, epilogue, OUTPUTS, LINES, gl.constexpr(1))),
            (_produce, (ring, taps, size, x, past, weights, LINES)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _buffers(source: tma.tensor_descriptor, A_STAGE: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [_STAGES * A_STAGE] + source.block_type.shape
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def _corner(tile: gl.tensor, size: _Size, LINES: gl.constexpr) -> gl.tuple:
    """Frames come first, since those of one place read the same inputs."""
    across, down = gl.cdiv(size.width, _PIXELS), gl.cdiv(size.height, _GROUPS * LINES)
    frame, place = tile % size.frames, tile // size.frames
    row, column = place // across % down * _GROUPS * LINES, place % across * _PIXELS
    return place // across // down, frame, row, column


@gluon.jit
def _frames_read(frame: gl.tensor, size: _Size) -> gl.tensor:
    """Those before the video's start are left out."""
    return gl.minimum(size.known + frame + 1, 3)


@gluon.jit
def _produce(
    ring: Ring,
    taps: gl.tuple,
    size: _Size,
    x: tma.tensor_descriptor,
    past: tma.tensor_descriptor,
    weights: gl.tuple,
    LINES: gl.constexpr,
) -> None:
    iteration = 0
    for tile in range(gl.program_id(0), size.tiles, gl.num_programs(0)):
        sample, frame, row, column = _corner(tile, size, LINES)
        for back in range(_frames_read(frame, size)):
            for right in range(3):
                for channel in range(0, size.inputs, _DEPTH):
                    slot, phase = iteration % _STAGES, iteration // _STAGES
                    mbarrier.wait(ring.free.index(slot), (phase & 1) ^ 1)
                    start = ((2 - back) * 9 + right) * size.inputs + channel
                    _load_taps(ring, taps, slot, weights, start, size.inputs, LINES)
                    corner = (row - 1, column + right - 1, channel)
                    if back > frame:
                        _load_lines(ring, slot, past, sample, size.known + frame - back, corner)
                    else:
                        _load_lines(ring, slot, x, sample, frame - back, corner)
                    iteration += 1


@gluon.jit
def _load_taps(
    ring: Ring,
    taps: gl.tuple,
    slot: gl.tensor,
    weights: gl.tuple,
    start: gl.tensor,
    inputs: gl.tensor,
    LINES: gl.constexpr,
) -> None:
    WIDE: gl.constexpr = taps[0].shape[1]
    ROWS: gl.constexpr = (_GROUPS * LINES + 2) * _PIXELS + 3 * (WIDE + WIDE // 2 * (len(taps) - 1))
    full = ring.full.index(slot)
    mbarrier.expect(full, ROWS * _DEPTH * 2)  # the bytes of the lines too
    for down in gl.static_range(3):
        for part in gl.static_range(len(taps)):
            place = (part * WIDE, start + 3 * down * inputs)
            async_load(weights[part], place, full, taps[part].index(3 * slot + down))


@gluon.jit
def _load_lines(
    ring: Ring,
    slot: gl.tensor,
    source: tma.tensor_descriptor,
    sample: gl.tensor,
    frame: gl.tensor,
    corner: gl.tuple,
) -> None:
    A_STAGE: gl.constexpr = ring.buffers.shape[0] // _STAGES
    row, column, channel = corner
    for line in range(A_STAGE):
        place = (sample, frame, row + line, column, channel)
        async_load(source, place, ring.full.index(slot), ring.buffers.index(slot * A_STAGE + line))


@gluon.jit
def _consume(
    ring: Ring,
    taps: gl.tuple,
    size: _Size,
    epilogue: _Epilogue,
    OUTPUTS: gl.constexpr,
    LINES: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = len(taps)
    done = 0
    for tile in range(gl.program_id(0), size.tiles, gl.num_programs(0)):
        sample, frame, row, column = _corner(tile, size, LINES)
        row += GROUP * LINES
        sums: gl.tuple = ()
        for line in gl.static_range(LINES):
            place = (sample, frame, row + line, column)
            for part in gl.static_range(PARTS):
                sums += (_start(epilogue, place, size, taps, part, OUTPUTS),)
        steps = _frames_read(frame, size) * 3 * (size.inputs // _DEPTH)
        for step in range(steps):  # Triton 3.6 would drop a `done` that only bounds the loop
            sums = _plus_products(sums, ring, taps, done + step, LINES, GROUP)
        done += steps
        for line in gl.static_range(LINES):
            place = (sample, frame, row + line, column)
            _finish(sums[line * PARTS : (line + 1) * PARTS], epilogue, place, size, OUTPUTS)


@gluon.jit
def _plus_products(
    sums: gl.tuple,
    ring: Ring,
    taps: gl.tuple,
    iteration: gl.tensor,
    LINES: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tuple:
    PARTS: gl.constexpr = len(taps)
    slot, phase = iteration % _STAGES, iteration // _STAGES
    mbarrier.wait(ring.full.index(slot), phase & 1)
    for line in gl.static_range(LINES + 2):
        pixels = ring.buffers.index(slot * (_GROUPS * LINES + 2) + GROUP * LINES + line)
        pixels = pixels.reshape([_PIXELS, _DEPTH])
        new: gl.tuple = ()
        for index in gl.static_range(LINES * PARTS):
            total = sums[index]
            if line - index // PARTS >= 0 and line - index // PARTS < 3:
                weights = taps[index % PARTS].index(3 * slot + line - index // PARTS)
                total = warpgroup_mma(pixels, weights.permute((1, 0)), total, is_async=True)
            new += (total,)
        sums = new
    sums = warpgroup_mma_wait(0, sums)
    mbarrier.arrive(ring.free.index(slot))
    return sums


@gluon.jit
def _pointers(
    video: _Video,
    place: gl.tuple,
    size: _Size,
    FIRST: gl.constexpr,
    WIDTH: gl.constexpr,
    OUTPUTS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """To some outputs of one line, and which of them exist."""
    sample, frame, row, column = place
    layout: gl.constexpr = sector_layout(WIDTH)
    own = gl.arange(0, _PIXELS, gl.SliceLayout(1, layout))[:, None]
    channel = FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    first = sample.to(gl.int64) * video.pixels_a_sample
    first += (frame.to(gl.int64) * size.height + row) * size.width + column
    inside = (video.pixels_a_sample > 0) & (row < size.height) & (column + own < size.width)
    return video.pointer + first * OUTPUTS + (own * OUTPUTS + channel), inside & (channel < OUTPUTS)


@gluon.jit
def _by_channel(
    vector: gl.tensor, FIRST: gl.constexpr, like: gl.tensor, OUTPUTS: gl.constexpr
) -> gl.tensor:
    channel = FIRST + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return gl.load(vector + channel, channel < OUTPUTS, other=0.0).to(gl.float32)[None, :]


@gluon.jit
def _start(
    epilogue: _Epilogue,
    place: gl.tuple,
    size: _Size,
    taps: gl.tuple,
    PART: gl.constexpr,
    OUTPUTS: gl.constexpr,
) -> gl.tensor:
    """A sum begins with its residual and bias, for which no registers would be left later."""
    FIRST: gl.constexpr = PART * taps[0].shape[1]
    WIDTH: gl.constexpr = taps[PART].shape[1]
    pointers, inside = _pointers(epilogue.residual, place, size, FIRST, WIDTH, OUTPUTS)
    residual = gl.load(pointers, inside, other=0.0)
    residual = gl.convert_layout(residual, mma_layout(4, WIDTH, residual.dtype)).to(gl.float32)
    return residual + _by_channel(epilogue.bias, FIRST, residual, OUTPUTS)


@gluon.jit
def _finish(
    parts: gl.tuple, epilogue: _Epilogue, place: gl.tuple, size: _Size, OUTPUTS: gl.constexpr
) -> None:
    WIDE: gl.constexpr = parts[0].shape[1]
    if epilogue.total.pixels_a_sample > 0:
        for part in gl.static_range(len(parts)):
            _store(parts[part], epilogue.total, place, size, part * WIDE, OUTPUTS)
    if epilogue.activated.pixels_a_sample > 0:
        squares = gl.sum(parts[0] * parts[0], 1)
        for part in gl.static_range(1, len(parts)):
            squares += gl.convert_layout(gl.sum(parts[part] * parts[part], 1), squares.type.layout)
        factors = OUTPUTS**0.5 / gl.maximum(gl.sqrt(squares), SMALLEST_LENGTH)
        for part in gl.static_range(len(parts)):
            y = parts[part] * by_row(factors, parts[part])
            y = silu(y * _by_channel(epilogue.gain, part * WIDE, y, OUTPUTS))
            _store(y, epilogue.activated, place, size, part * WIDE, OUTPUTS)


@gluon.jit
def _store(
    y: gl.tensor,
    video: _Video,
    place: gl.tuple,
    size: _Size,
    FIRST: gl.constexpr,
    OUTPUTS: gl.constexpr,
) -> None:
    pointers, inside = _pointers(video, place, size, FIRST, y.shape[1], OUTPUTS)
    y = y.to(video.pointer.dtype.element_ty)
    gl.store(pointers, gl.convert_layout(y, pointers.type.layout), inside)
