"""Measures the best FLOP/s that a device reaches in matmuls, for `ettprobe calibrate`."""

import time
from collections.abc import Callable

import torch
from torch.nn import functional

# Short enough that a thread's slice of a busy machine can hold a whole burst.
BURST_SECONDS = 0.005
TRIAL_SECONDS = 0.08  # for each dtype, size and layout
# No larger size is tried after one that takes this long: the next would take eight times more.
LONG_SECONDS = 0.02
SIZES = {"cpu": (128, 256, 512, 1024), "cuda": (2048, 4096, 8192)}
DTYPES = {
    "cpu": ("fp64", "fp32", "fp16", "bf16"),
    "cuda": ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8"),
}
_TORCH_DTYPES = {"fp64": "float64", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}


def best_rate(device: torch.device, dtype: str) -> float:
    torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
    best = 0.0
    for size in SIZES[device.type]:
        # A linear layer's forward has the second operand transposed; its backward has not.
        layouts = (True,) if dtype == "fp8" else (True, False)
        seconds = min(_fastest(_matmul(device, dtype, size, t), device) for t in layouts)
        best = max(best, 2 * size**3 / seconds)
        if seconds > LONG_SECONDS:
            break
    return best


def _matmul(device: torch.device, dtype: str, size: int, transpose: bool) -> Callable[[], object]:
    # Random values, since a GPU multiplies zeros with less power and so at a higher clock.
    kind = getattr(torch, _TORCH_DTYPES.get(dtype, "float32"))
    a, b = (torch.randn(size, size, device=device).to(kind) for _ in range(2))
    b = b.t() if transpose else b
    if dtype == "fp8":
        one, whole = torch.ones((), device=device), functional.ScalingType.TensorWise
        return lambda: functional.scaled_mm(a, b, one, whole, one, whole, use_fast_accum=True)
    out = torch.empty_like(a)
    return lambda: torch.mm(a, b, out=out)


def _fastest(matmul: Callable[[], object], device: torch.device) -> float:
    """Seconds for one matmul, in the best of several bursts."""

    def burst(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            matmul()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start) / count

    burst(1)  # loads the kernel
    deadline = time.perf_counter() + TRIAL_SECONDS
    best = burst(1)
    while time.perf_counter() < deadline:
        best = min(best, burst(int(BURST_SECONDS / best) + 1))
    return best
