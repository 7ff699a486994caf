"""Videos in the page."""

import base64
import random
from io import BytesIO

from PIL import Image, ImageSequence

from bench_backends.reports.html import pictures
from support import pipeline_row, run_of


def with_video(folder, name, frames):
    options = {"save_all": True, "lossless": True, "method": 0, "duration": 50}
    frames[0].save(folder / f"{name}.webp", append_images=frames[1:], **options)
    frames[0].save(folder / f"{name}.png")
    return pipeline_row(name, 1000, video=f"{name}.webp", image=f"{name}.png")


def greys(*shades):
    return [Image.new("RGB", (8, 8), (shade,) * 3) for shade in shades]


def triptychs(folder, *rows):
    return pictures.Gallery(run_of(*rows, folder=folder)).triptychs(rows)


def decoded(url):
    return Image.open(BytesIO(base64.b64decode(url.partition(",")[2])))


def shade_every_50_ms(url):
    frames = ((f.convert("L"), f.info["duration"]) for f in ImageSequence.Iterator(decoded(url)))
    return [frame.getpixel((0, 0)) for frame, ms in frames for _ in range(ms // 50)]


def test_the_difference_is_of_the_same_moments_though_webp_merges_equal_frames(tmp_path):
    eager = with_video(tmp_path, "eager", greys(10, 20, 30, 40))
    [shown] = triptychs(tmp_path, eager, with_video(tmp_path, "a", greys(10, 10, 33, 40)))
    assert [shade_every_50_ms(url) for url in shown.panels.values()] == [
        [10, 20, 30, 40],
        [10, 10, 33, 40],
        [0, 8 * 10, 8 * 3, 0],
    ]
    assert {decoded(url).info["loop"] for url in shown.panels.values()} == {0}


def test_a_long_video_shrinks_and_later_rows_show_stills(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "_VIDEO_PIXELS", 4 * 32 * 16)
    monkeypatch.setattr(pictures, "_PAGE_VIDEO_BYTES", 1000)
    rng = random.Random(0)
    noise = [Image.frombytes("RGB", (64, 32), rng.randbytes(64 * 32 * 3)) for _ in range(4)]
    first, second = triptychs(tmp_path, *(with_video(tmp_path, n, noise) for n in ("eager", *"ab")))
    video = decoded(first.panels["this backend"])
    assert (video.size, video.n_frames) == ((32, 16), 4)
    assert (second.title, second.is_video) == ("b (still frames)", False)


def test_a_damaged_video_leaves_the_still_frames(tmp_path):
    rows = [with_video(tmp_path, name, greys(10, 20)) for name in ("eager", "a")]
    (tmp_path / "a.webp").write_bytes((tmp_path / "a.webp").read_bytes()[:60])
    [shown] = triptychs(tmp_path, *rows)
    assert {decoded(url).format for url in shown.panels.values()} == {"PNG"}
