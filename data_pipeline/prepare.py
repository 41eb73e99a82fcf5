"""Turning recordings into a training set, in parts. Several processes can share the work, and each can be resumed."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from data_pipeline import stamps
from data_pipeline.fitting import fit_autoencoder, suited_config
from data_pipeline.movement_fit import fit_movement
from data_pipeline.parts import SKIPPED, PartWriter, update_all
from wc_jax import formats
from wc_jax.data import dataset, meshes, published
from wc_jax.data.clips import CLIP_FRAMES, MemorySearch
from wc_jax.data.layout import RoundId
from wc_jax.data.recordings import Recordings
from wc_jax.data.ticks import Ticks
from wc_jax.errors import InputError
from wc_jax.game import COUNTER_STRIKE, Game
from wc_jax.models import presets
from wc_jax.models.autoencoders.autoencoder import Autoencoder, AutoencoderConfig
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.system.files import lock_workdir, parse, read_json
from wc_jax.weights import bundle, hub, release, shipped, sources

_ROUNDS_IN_PART = 8
_ROUNDS_FOR_MOVEMENT = 32
_USUAL_AUTOENCODERS = {
    **{names.game.name: names.model for names in shipped.MODELS.values()},
    COUNTER_STRIKE.name: hub.SCHEME + release.WAN_DIFFUSERS,
}


@dataclasses.dataclass(frozen=True)
class Encoder:
    """An autoencoder that is made on demand, as that may take long, and a `name` by which a resumed job knows it."""

    name: str
    config: AutoencoderConfig
    make: Callable[[], Autoencoder]

    @classmethod
    def of(cls, autoencoder: Autoencoder) -> "Encoder":
        """Wraps an autoencoder that exists already."""
        return cls(f"{autoencoder.config.kind} {autoencoder.fingerprint}", autoencoder.config, lambda: autoencoder)


@dataclasses.dataclass(frozen=True)
class Sources:
    """The optional data that recordings have besides video and tick tables."""

    mesh: bool
    depth: bool
    visibility: bool

    @classmethod
    def of(cls, recordings: Recordings) -> "Sources":
        """Looks for the maps' meshes, which all or none must have, and for depth and visibility in the first round."""
        meshed = {i.map: bool(meshes.solid_path(root, i.map)) for i, root in recordings.roots.items()}
        if any(meshed.values()) and (bare := [name for name, has in meshed.items() if not has]):
            raise InputError(f"{recordings.root / 'maps'}: has no mesh for {', '.join(bare)}; add one for every map")
        game_round = recordings.round(recordings.ids[0])
        slots = range(recordings.game.players)
        depth, labelled = (
            any(game_round.file(s, name).exists() for s in slots) for name in ("depth.npz", "visibility.npz")
        )
        return cls(any(meshed.values()), depth, labelled)

    def left_out(self) -> Iterator[str]:
        """Yields a sentence for each feature that cannot be trained because its data is missing."""
        if not self.mesh:
            yield "There is no map mesh, so no memory blocks: skip stage 2s. The others will train without memory."
        if not (self.mesh or self.depth):
            yield "There is no depth, so no state model can be trained: clients will be given the recorded states."
        if not (self.mesh or self.depth or self.visibility):
            yield "There are no visibility labels, so the field shows everyone in the frustum, even behind walls."


def _parts(recordings: Recordings) -> Iterator[tuple[str, str, list[RoundId]]]:
    """Yields each part's split, folder name and rounds. A map's rounds come together, so its mesh is read once."""
    for split in (dataset.TRAIN, dataset.HELD_OUT):
        ids = sorted(recordings.split(held_out=split == dataset.HELD_OUT), key=lambda round_id: round_id.map)
        for part, first in enumerate(range(0, len(ids), _ROUNDS_IN_PART)):
            yield split, f"{split}-{part:05d}", ids[first : first + _ROUNDS_IN_PART]


def _with_movement(recordings: Recordings) -> Game:
    """Returns the recordings' game. If it has no movement rule, one is fitted to some training rounds and reported."""
    game = recordings.game
    if game.movement is not None:
        return game
    tables: list[Ticks] = []
    for round_id in recordings.split(held_out=False)[:_ROUNDS_FOR_MOVEMENT]:
        with contextlib.suppress(InputError):  # It has been reported as skipped.
            tables += recordings.round(round_id, lambda _: None).ticks.values()
    if (fit := fit_movement(game, tables)) is None:
        print("Nobody walks in these rounds, so there is no movement rule: clients will be given the recorded states.")
        return game
    print(
        f"The movement rule was fitted. After a second it misses by a median of {fit.error:.1f} u, and standing still "
        f"by {fit.standing_error:.1f}; a body is {game.body_width:g} u wide."
    )
    return dataclasses.replace(game, movement=fit.rule)


def _read_job(path: Path) -> formats.Record:
    """Returns what a folder was started with. Its game has the defaults of the keys that `Game` has gained since."""
    job = formats.read_record(path, "preparation")
    return job | {"game": dataclasses.asdict(parse(job.get("game"), Game, path))}


def prepare(
    recordings: Recordings, out: Path, encoder: Encoder, search: MemorySearch, *, share: tuple[int, int] = (0, 1)
) -> dataset.Manifest | None:
    """Writes this process's parts of a training set into `out`, except those whose files have not changed.

    `share` is the index of this process and the number of processes, which take the parts in turn. Returns the
    manifest, which it also writes, once all parts exist, or None while other processes still have parts to write.
    """
    if not recordings.split(held_out=False):
        raise InputError(f"{recordings.root}: all its matches are held out; add one that is not, such as match 2")
    if any(side % search.patch for side in encoder.config.latent_shape[:2]):
        raise InputError(
            f"--patch: {search.patch} does not divide the latents {encoder.config.latent_shape}; change it"
        )
    if 2 * search.block >= CLIP_FRAMES:
        raise InputError(
            f"--block: two blocks of {search.block} do not fit in a clip of {CLIP_FRAMES} frames; lower it"
        )
    has = Sources.of(recordings)
    digest = recordings.digest()
    settings = {"game": recordings.game, "memory": search, "has": has}
    job = {"recordings": digest, "autoencoder": encoder.name, "video_per_latent": encoder.config.video_per_latent}
    job = formats.numbered(job | {key: dataclasses.asdict(value) for key, value in settings.items()})  # type: ignore[call-overload]
    locked = functools.partial(lock_workdir, out, "prepare.json", job, wait=True, read=_read_job)
    with locked():
        if not (out / bundle.AUTOENCODER).exists():
            bundle.save_autoencoder(out, encoder.make())
    writer = PartWriter(recordings, out, encoder.config, search, has.mesh or has.depth)
    parts = list(_parts(recordings))
    update_all(writer, {name: ids for _, name, ids in parts[share[0] :: share[1]]})
    if not all((out / name).exists() for _, name, _ in parts):
        return None

    skipped = sum(
        (collections.Counter(read_json(out / name / SKIPPED, dict[str, int])) for _, name, _ in parts),
        collections.Counter(),
    )
    filled = {
        split: tuple(name for kind, name, _ in parts if kind == split and dataset.has_clips(out / name))
        for split in (dataset.TRAIN, dataset.HELD_OUT)
    }
    if not filled[dataset.TRAIN]:
        reasons = "; ".join(f"{count} {reason}" for reason, count in skipped.items())
        raise InputError(f"{recordings.root}: gives no clip to train on (skipped {reasons}); run `wc-jax check` on it")
    manifest = dataset.Manifest(
        _with_movement(recordings),
        encoder.config,
        bundle.load_autoencoder(out, encoder.config).fingerprint,
        digest,
        search,
        writer.depth,
        filled,
        dict(skipped),
        trained_on=tuple(map(recordings.play_hash, recordings.split(held_out=False))),
        files_hash=stamps.digest(out / name for _, name, _ in parts),
    )
    with locked():
        formats.write(out / dataset.MANIFEST, manifest)
    return manifest


def _encoder(
    recordings: Recordings,
    name: str | None,
    steps: int,
    size: tuple[int, int] | None,
    stride: int | None,
    channels: int | None,
    latent_std: float,
) -> Encoder:
    """Returns the autoencoder that is named, a new one that is fitted in `steps`, or else the game's usual one."""
    if name and steps:
        raise InputError("--autoencoder and --fit-autoencoder exclude each other; pass one of them")
    is_usual = channels is None and latent_std == 1
    if steps:
        config = suited_config(recordings, size, stride or 1, channels or presets.DOOM_AUTOENCODER.channels)
        fit = functools.partial(fit_autoencoder, recordings, config, steps, latent_std)
        latents = "" if is_usual else f", to {config.channels} channels of deviation {latent_std:g}"
        return Encoder(f"fitted at {config.size} in {steps} steps{latents}", config, fit)
    if not is_usual:
        raise InputError("--channels and --latent-std are for a new autoencoder; add --fit-autoencoder")
    name = name or _USUAL_AUTOENCODERS.get(recordings.game.name)
    if not name:
        raise InputError(f"{recordings.root}: {recordings.game.name} has no autoencoder yet; pass --fit-autoencoder")
    autoencoder = sources.autoencoder(name, size or WanVae.size)
    whole_tokens = autoencoder.config.local or not any(side % 32 for side in autoencoder.config.size)
    if size and (size != autoencoder.config.size or not whole_tokens):
        raise InputError(f"--size: does not suit {name}; leave it out, or use multiples of 32 with a Wan2.2 file")
    if stride not in (None, autoencoder.config.video_per_latent):
        raise InputError(
            f"--video-per-latent: {name} has {autoencoder.config.video_per_latent}; pass --fit-autoencoder for another"
        )
    return Encoder.of(autoencoder)


def prepare_named(
    data: str,
    out: Path,
    *,
    autoencoder: str | None = None,
    fit_steps: int = 0,
    channels: int | None = None,
    latent_std: float = 1,
    size: tuple[int, int] | None = None,
    video_per_latent: int | None = None,
    recent: int | None = None,
    patch: int | None = None,
    block: int | None = None,
    hosts: int = 1,
    host: int = 0,
) -> None:
    """Prepares the recordings that are named `data`, and prints the outcome. The options are `wc-jax prepare`'s."""
    if host >= hosts:
        raise InputError(f"--host: {host} is not one of {hosts} --hosts, which count from 0; correct either")
    recordings = published.open_recordings(data)
    if hub.is_address(data):  # The published rounds are all held out, and only serve to try a stage.
        recordings = dataclasses.replace(recordings, holds_out=False)
    for line in Sources.of(recordings).left_out():
        print(line)
    encoder = _encoder(recordings, autoencoder, fit_steps, size, video_per_latent, channels, latent_std)
    usual = MemorySearch.of(presets.DOOM if encoder.config.local else presets.PAPER)
    search = MemorySearch(recent or usual.recent, patch or usual.patch, block or usual.block)
    if manifest := prepare(recordings, out, encoder, search, share=(host, hosts)):
        for reason, count in manifest.skipped.items():
            print(f"Skipped {count} {reason}")
        print(f"The training set is {out}")
    else:
        print(f"This host's parts of {out} are finished. The last host to end completes the set.")
