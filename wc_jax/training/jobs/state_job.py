"""Sets up the training of the state model and the depth head."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import jax

from wc_jax.arrays import Params
from wc_jax.data import dataset, loader
from wc_jax.data.clips import DEPTH_SCALE
from wc_jax.data.dataset import Split, TrainingSet
from wc_jax.data.index import PLACE_UNIT, Index
from wc_jax.errors import InputError
from wc_jax.models.state.cells import CellTable
from wc_jax.models.state.spec import StateSpec
from wc_jax.parallel.pod import Pod
from wc_jax.training.config import StateRunConfig
from wc_jax.training.feeding.batches import Batches, BatchSource
from wc_jax.training.fitting.floor_fit import fit_floors
from wc_jax.training.jobs.job import Job, held_out_split
from wc_jax.training.parameters import optimizer
from wc_jax.training.runs.run import open_run
from wc_jax.weights import state_bundle
from wc_jax.weights.state_bundle import StateBundle
from wc_jax.world.floor import Floor


def _cell_table(index: Index, size: tuple[float, float, float]) -> CellTable:
    """Returns the table of all map cells of that `size` in which a player of the training set has been."""
    if any(side <= 0 or side % PLACE_UNIT for side in size):
        raise InputError(f"config.cell_size: {size} does not fit the set's lattice; use multiples of {PLACE_UNIT}")
    return CellTable.covering(size, index.places[:, 0], PLACE_UNIT * index.places[:, 1:])


@contextlib.contextmanager
def open_job(config: StateRunConfig, pod: Pod, workdir: str | None, data: TrainingSet) -> Iterator[Job]:
    """Starts or resumes a run of the state model and the depth head, and yields its job."""
    scale = config.model.depth_head.scale
    game = data.manifest.game
    frames = config.model.state_model.window
    if scale not in (1, DEPTH_SCALE):
        raise InputError(f"config.model.depth_head.scale: training sets serve 1 or {DEPTH_SCALE}; choose one of them")
    if not data.manifest.depth:
        raise InputError(f"config.data: {config.data} has no depth; add a map mesh or depth.npz, and prepare again")
    loader.require_frames("config.model.state_model.window", frames)
    split = data.split(dataset.TRAIN)
    autoencoder = data.autoencoder.config
    cells = _cell_table(split.index, config.cell_size)
    spec = StateSpec(
        **vars(config.model),
        game=game,
        latent_shape=autoencoder.latent_shape,
        video_per_latent=autoencoder.video_per_latent,
        cells=cells,
    )
    rows = pod.own_rows(config.batch_size)

    def source(split: Split, seed: int, count: int) -> BatchSource:
        draw = loader.depth_windows(split, frames=frames, depth_scale=scale)
        return functools.partial(loader.batches, lambda _: draw, seed=seed, rows=rows, stop=count)

    def initial_state() -> optimizer.TrainState:
        return optimizer.initial_state(config, spec.init_params(jax.random.key(config.seed)))

    @functools.cache
    def floors() -> Floor | None:
        if (found := fit_floors(game, split)) is None:
            print("The players have not covered the maps' floors, so clients will take walls from predicted depth.")
        return found

    held_out = Batches(pod, source(held_out_split(data), 0, config.val_batches), config.batch_size)
    with open_run(workdir, config, pod, lambda: data.hashes) as run:

        def save_bundle(folder: Path, params: Params) -> None:
            state_bundle.save(
                folder, StateBundle(spec, params, data.manifest.autoencoder_hash, run.provenance, floors())
            )

        yield Job(
            config=config,
            spec=spec,
            pod=pod,
            run=run,
            batches=run.training_batches(source(split, config.seed, config.steps)),
            held_out=held_out,
            initial_state=functools.partial(run.state, initial_state),
            save_bundle=save_bundle,
        )
