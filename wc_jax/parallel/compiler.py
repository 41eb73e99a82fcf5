"""The options that XLA compiles training programs with, by platform."""

import os
from typing import Any

from wc_jax.parallel.devices import DEVICES

Options = dict[str, Any]

_GPU: Options = {
    # These let the gather of the next layer's weights, and the scatter of the last one's gradient, overlap this layer.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_pipelined_all_gather": True,
    "xla_gpu_enable_pipelined_reduce_scatter": True,
    "xla_gpu_enable_while_loop_double_buffering": True,
    # Products go to cuBLAS. Triton takes longer to compile, and finds no tiling for some under sequence parallelism.
    "xla_gpu_enable_triton_gemm": False,
}
_TPU: Options = {"xla_enable_async_all_gather": True, "xla_tpu_overlap_compute_collective_tc": True}
_TPU_AFTER_V4: Options = {
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
}


def tuned_options(platform: str, kind: str, *, deterministic: bool = False) -> Options:
    """Returns the options for a device, without those that the user has set in `XLA_FLAGS` or `LIBTPU_INIT_ARGS`."""
    options: Options = {}
    if platform == "gpu":
        options = _GPU | ({"xla_gpu_deterministic_ops": True} if deterministic else {})
    elif platform == "tpu":
        options = _TPU if kind == DEVICES["v4"].kind else _TPU | _TPU_AFTER_V4
    flags = f"{os.environ.get('XLA_FLAGS', '')} {os.environ.get('LIBTPU_INIT_ARGS', '')}".split()
    chosen = {flag.lstrip("-").partition("=")[0] for flag in flags}
    return {name: value for name, value in options.items() if name not in chosen}
