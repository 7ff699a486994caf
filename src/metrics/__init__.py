"""The built-in measures of how far a lossy row's pictures and sound are from eager's."""

from .. import MetricSpec, hookimpl

_NOTHING_ALIKE_DB = 15


@hookimpl
def bench_register_metrics() -> list[MetricSpec]:
    return [
        MetricSpec(
            "psnr",
            f"{__name__}.pixels:psnr",
            description="peak signal-to-noise ratio in dB, up to 100",
            default=True,
            limits_for_caches=(28, 24),
            floor=_NOTHING_ALIKE_DB,
        ),
        MetricSpec(
            "ssim", f"{__name__}.pixels:ssim", description="structural similarity", default=True
        ),
        MetricSpec(
            "dinov2",
            f"{__name__}.dinov2:distance",
            description="cosine distance between the patches that DINOv2 sees; downloads 88 MB",
            higher_is_better=False,
        ),
        MetricSpec(
            "snr",
            f"{__name__}.sound:snr",
            description="of sound: signal-to-noise ratio of the spectrogram in dB, up to 100",
            medium="sound",
            default=True,
            floor=_NOTHING_ALIKE_DB,
        ),
    ]
