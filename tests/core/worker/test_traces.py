import pytest

from bench_backends import BenchError
from bench_backends.core.worker.traces import breakdown, group_of


def event(category, name, start, length, launch=None):
    arguments = {"External id": launch} if launch else {}
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": start,
        "dur": length,
        "tid": 1,
        "args": arguments,
    }


@pytest.mark.parametrize(
    ("name", "group"),
    [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_bias_TNT", "matmul"),
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64", "matmul"),
        ("triton_tem_fused_addmm_3", "matmul"),
        ("triton_tem_fused__scaled_dot_product_cudnn_attention_addmm_view_7", "matmul"),
        ("triton_tem_fused_flex_attention_0", "attention"),
        ("aten::_scaled_mm", "matmul"),
        ("aten::baddbmm", "matmul"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("fmha_cutlassF_bf16_aligned_64x128_rf_sm80", "attention"),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "convolution"),
        ("triton_tem_fused_convolution_1", "convolution"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_addmm_7", "rest"),
        ("aten::upsample_bilinear2d", None),
        ("convert_element_type_kernel", None),
        ("GammaBetaBackwardCUDAKernel", None),
    ],
)
def test_group(name, group):
    assert group_of(name) == group


def test_gpu_step_is_its_groups_and_its_idle_time():
    events = [
        event("kernel", "nvjet_before_the_window", 0, 900),
        event("user_annotation", "steps", 1000, 8000),
        event("gpu_user_annotation", "steps", 1500, 7000),
        event("cpu_op", "aten::cudnn_convolution", 1100, 50, launch=7),
        event("kernel", "nvjet_gemm", 2000, 1000, launch=7),
        event("kernel", "nvjet_gemm", 3000, 3000),
        event("kernel", "flash_fwd", 5000, 2000),  # overlaps the last for 1000, on another stream
        event("gpu_memcpy", "Memcpy DtoD", 8000, 500),
    ]
    found = breakdown(events, "steps", calls=2, on_gpu=True)
    assert found.groups_ms == {"matmul": 1.5, "attention": 1, "convolution": 0.5, "rest": 0.25}
    assert (found.total_ms, found.idle_ms) == (4, 1.25)
    assert [(k.name, k.ms, k.calls) for k in found.top_kernels[:1]] == [("nvjet_gemm", 1.5, 0.5)]


def test_cpu_operator_is_counted_once_with_all_that_it_calls():
    events = [
        event("user_annotation", "steps", 0, 10_000),
        event("cpu_op", "Torch-Compiled Region: 0/0", 0, 9000),
        event("cpu_op", "aten::scaled_dot_product_attention", 1000, 4000),
        event("cpu_op", "aten::bmm", 1000, 3000),
        event("cpu_op", "aten::mm", 6000, 1000),
    ]
    found = breakdown(events, "steps", calls=1, on_gpu=False)
    assert found.groups_ms == {"matmul": 1, "attention": 4, "convolution": 0, "rest": 5}


def test_kernel_that_the_profiler_dropped_is_not_idle_time():
    launch = event("cuda_runtime", "cudaLaunchKernel", 10, 1) | {"args": {"correlation": 4}}
    kernel = event("kernel", "nvjet", 20, 5) | {"args": {"correlation": 4}}
    events = [event("user_annotation", "steps", 0, 100), launch]
    assert breakdown([*events, kernel], "steps", calls=1, on_gpu=True).idle_ms == pytest.approx(
        0.095
    )
    with pytest.raises(BenchError, match="dropped 1 kernels"):
        breakdown(events, "steps", calls=1, on_gpu=True)
