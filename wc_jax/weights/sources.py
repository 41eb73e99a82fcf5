"""Resolves the names of models to files on this machine. A model on the Hub is downloaded and converted once."""

import hashlib
from collections.abc import Callable, Sequence

import filelock
import jax
import numpy as np

from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.system.paths import cache_folder
from wc_jax.weights import bundle, convert, hub, infer_config, shipped, tensors


def model(name: str, *, stages: Sequence[str] = (), before_download: Callable[[int], None] = lambda _: None) -> str:
    """Returns the name of a local bundle: a shipped one, `name` itself, or the cached conversion of one on the Hub.

    A model from the Hub is of the first of `stages` that it has. `before_download` is given the bytes of its
    generator's files, and may refuse them.
    """
    if not hub.is_address(name):
        return shipped.bundle_name(name)
    chosen = convert.plan(name, wanted=stages)
    key = hashlib.sha256(repr(chosen).encode()).hexdigest()[:16]
    folder = cache_folder() / "models" / f"{chosen.generator[0].repo.replace('/', '--')}-stage{chosen.stage}-{key}"
    if not folder.exists():
        before_download(sum(file.size for file in chosen.generator))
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


def fastest_decoder() -> str | None:
    """Returns the file of the quickest small decoder that the user has put into the cache, if there is one."""
    paths = (cache_folder() / "decoders" / f"{name}.safetensors" for name in ("taew2_2", "taew2_2_super"))
    return next((str(path) for path in paths if path.is_file()), None)
