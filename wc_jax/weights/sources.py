"""Resolves the names of models to files on this machine. A model on the Hub is downloaded and converted once."""

import hashlib
from collections.abc import Sequence

import filelock
import jax
import numpy as np

from wc_jax.errors import InputError
from wc_jax.files import cache_folder
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.parallel import devices
from wc_jax.parallel.mesh import client_mesh
from wc_jax.weights import bundle, convert, hub, infer_config, shipped, tensors

# The memory of a client's KV cache, and of its activations and decoder, as fractions of the generator's bytes.
_CACHE_BYTES = 0.2
_CLIENT_BYTES = 0.3


def require_memory(generator_bytes: int, other_bytes: int, clients: int, chips: int) -> None:
    """Raises an error if, by an estimate, the devices cannot hold these weights and that many `clients`.

    It is called before a download, so that nobody fetches a model that cannot run.
    """
    local = clients * chips // client_mesh(clients, chips=chips).size
    weights = generator_bytes / chips + other_bytes
    each = generator_bytes * (_CACHE_BYTES / chips + _CLIENT_BYTES)
    if weights + local * each > (room := devices.memory_bytes()):
        fitting = int((room - weights) // each)
        remedy = (
            f"pass --clients {fitting}, or use more devices"
            if fitting > 0
            else "split it with --chips, or use a larger device"
        )
        raise InputError(
            f"--model: {local} client(s) on a device need about {(weights + local * each) / 1e9:.1f} GB, and this "
            f"{jax.local_devices()[0].device_kind} has {room / 1e9:.1f}; {remedy}"
        )


def model(name: str, *, stages: Sequence[str] = (), clients: int = 0, chips: int = 1) -> str:
    """Returns the name of a local bundle: a shipped one, `name` itself, or the cached conversion of one on the Hub.

    A model from the Hub is of the first of `stages` that it has. It is fetched only if this machine can run that many
    `clients` of it, each on `chips` devices.
    """
    if not hub.is_address(name):
        return shipped.bundle_name(name)
    chosen = convert.plan(name, wanted=stages)
    if clients:
        generator = sum(file.size for file in chosen.generator)
        served = generator // 2 if "fp32" in chosen.generator[0].name else generator
        require_memory(served, sum(file.size for file in chosen.files) - generator, clients, chips)
    key = hashlib.sha256(repr(chosen).encode()).hexdigest()[:16]
    folder = cache_folder() / "models" / f"{chosen.generator[0].repo.replace('/', '--')}-stage{chosen.stage}-{key}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
        if not folder.exists():
            convert.to_bundle(folder, chosen)
    return str(folder)


def autoencoder(name: str, size: tuple[int, int] = WanVae.size) -> Autoencoder:
    """Returns the autoencoder of the bundle `name`, or loads published weights of the Wan2.2 VAE or taew2_2."""
    if bundle.is_bundle(folder := shipped.bundle_name(name)):
        return bundle.load(folder).autoencoder
    (path,) = hub.fetch([convert.autoencoder_file(name)])
    return jax.tree.map(lambda x: np.asarray(x, np.float32), infer_config.autoencoder(tensors.read(path), path, size))
