"""The options that XLA compiles programs with, by platform."""

import functools
import os

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AbstractMesh, Mesh

from wc_jax.parallel.devices import DEVICES
from wc_jax.system.paths import cache_folder

Options = dict

_ANY_GPU: Options = {
    "xla_gpu_dot_merger_threshold_mb": 0,  # It would join the q, k and v matrices anew in every pass.
    # Products go to cuBLAS. Triton takes longer to compile, and finds no tiling for some under sequence parallelism.
    "xla_gpu_enable_triton_gemm": False,
    "xla_disable_hlo_passes": "cublas-pad-for-gemms",  # It would copy every activation to add 4 rows to 4,284.
}
_GPU_CLIENT: Options = _ANY_GPU | {
    "xla_gpu_enable_cublaslt": True,  # It adds the bias and applies GELU within a product.
    "xla_gpu_force_conv_nhwc": True,  # Else the decoder's 3D convolutions transpose every activation.
    "xla_allow_excess_precision": False,  # Else the residual goes from kernel to kernel in float32.
}
# This effort lets the gather of the next layer's weights, and the scatter of the last one's gradient, overlap this
# layer. Unlike XLA's separate flags for that, it keeps its name, and unrolls only the loops that have transfers.
_GPU: Options = _ANY_GPU | {"exec_time_optimization_effort": 0.2}
_TPU: Options = {
    "xla_enable_async_all_gather": True,
    "xla_tpu_enable_async_all_to_all": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}
_TPU_AFTER_V4: Options = {
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
    "xla_tpu_scoped_vmem_limit_kib": 49152,  # Room for splash's blocks. A v4 has no more than its default.
}


def _without_users(options: Options) -> Options:
    """Returns `options` without those that the user has set in `XLA_FLAGS` or `LIBTPU_INIT_ARGS`."""
    flags = f"{os.environ.get('XLA_FLAGS', '')} {os.environ.get('LIBTPU_INIT_ARGS', '')}".split()
    chosen = {flag.lstrip("-").partition("=")[0] for flag in flags}
    return {name: value for name, value in options.items() if name not in chosen}


@functools.cache
def _is_known(name: str, value: str | bool) -> bool:
    try:
        jax.jit(jnp.negative).lower(0.0).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def client_options(mesh: Mesh | AbstractMesh) -> Options:
    """Returns the options for a client's block and decoder on `mesh` that this version of XLA knows."""
    device = mesh.abstract_mesh.abstract_device
    options = _GPU_CLIENT if device and device.platform == "gpu" else {}
    return {name: value for name, value in _without_users(options).items() if _is_known(name, value)}


def tuned_options(platform: str, kind: str, *, deterministic: bool = False) -> Options:
    """Returns the options for training on a device."""
    options: Options = {}
    if platform == "gpu":
        options = _GPU | ({"xla_gpu_deterministic_ops": True} if deterministic else {})
    elif platform == "tpu":
        options = _TPU if kind == DEVICES["v4"].kind else _TPU | _TPU_AFTER_V4
    return _without_users(options)


def keep_programs() -> None:
    """Has JAX keep compiled programs in the user's cache, unless it has been told where to keep them."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)  # Many small ones add up to seconds.
        compilation_cache.reset_cache()  # Anything that has been compiled so far has found none.
