"""Peak arithmetic rates of known GPUs. An unknown card gets no figure rather than a guess."""

# Dense 16-bit tensor-core TFLOP/s from NVIDIA's datasheets, as collected in torchtitan's
# torchtitan/tools/utils.py and, for the H200 NVL and GeForce cards, nanochat's nanochat/common.py.
# GeForce rates are with the float32 sums that torch uses by default.
# Names must match whole: a MIG slice or an NVL card is another device.
_DENSE_16_BIT_TFLOPS = {
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA B200": 2250,
    "NVIDIA B300 SXM6 AC": 2250,
    "NVIDIA GB200": 2500,
    "NVIDIA GeForce RTX 4090": 165.2,
    "NVIDIA GeForce RTX 5090": 209.5,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 836,
    "NVIDIA L40S": 362,
}


def peak_tflops(device_name: str, dtype: str) -> float | None:
    """None for float32 too, where matrix products and convolutions run on different units."""
    return _DENSE_16_BIT_TFLOPS.get(device_name) if dtype in ("bfloat16", "float16") else None
