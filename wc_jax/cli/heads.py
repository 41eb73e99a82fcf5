"""Wires the training of the state model and the depth head together."""

import functools
from pathlib import Path

import jax

from data_pipeline import dataset, loader
from data_pipeline.clips import DEPTH_SCALE
from data_pipeline.dataset import TrainingSet
from data_pipeline.index import PLACE_UNIT, Index
from wc_jax.errors import InputError
from wc_jax.models.cells import CellTable
from wc_jax.models.layers import Params
from wc_jax.parallel.mesh import shardings, training_mesh
from wc_jax.state_spec import StateSpec
from wc_jax.training import heads, loop
from wc_jax.training.batches import own_rows
from wc_jax.training.config import HeadsRunConfig
from wc_jax.training.optimizer import Learner
from wc_jax.training.run import open_run
from wc_jax.weights import state_bundle
from wc_jax.weights.state_bundle import StateBundle


def _cell_table(index: Index, size: tuple[float, float, float]) -> CellTable:
    """Every cell in which a player has been."""
    if any(side <= 0 or side % PLACE_UNIT for side in size):
        raise InputError(f"config.cell_size: {size} does not fit the set's lattice; use multiples of {PLACE_UNIT}")
    return CellTable.covering(size, index.places[:, 0], PLACE_UNIT * index.places[:, 1:])


def train(config: HeadsRunConfig, workdir: Path, data: TrainingSet) -> None:
    scale, game, frames = config.model.depth_head.scale, data.manifest.game, config.model.state_model.window
    if scale not in (1, DEPTH_SCALE):
        raise InputError(f"config.model.depth_head.scale: training sets serve 1 or {DEPTH_SCALE}; choose one of them")
    if not data.manifest.depth:
        raise InputError(f"config.data: {config.data} has no depth; add a map mesh or depth.npz, and prepare again")
    loader.require_frames("config.model.state_model.window", frames)
    mesh = training_mesh(config.batch_size, config.fsdp, config.accumulate)
    split, latent_shape = data.split(dataset.TRAIN), data.autoencoder.config.latent_shape
    cells = _cell_table(split.index, config.cell_size)
    spec = StateSpec(**vars(config.model), game=game, latent_shape=latent_shape, cells=cells)
    draw, rows = loader.examples(split, frames, scale), own_rows(mesh, config.batch_size)
    batches = functools.partial(loader.batches, lambda _: draw, config.seed, rows, stop=config.steps)

    def create() -> Learner:
        return loop.initial_state(config, spec.init_params(jax.random.key(config.seed)))

    with open_run(workdir, config, data.hashes) as run:

        def save(folder: Path, params: Params) -> None:
            state_bundle.save(folder, StateBundle(spec, params, data.manifest.autoencoder_hash, run.provenance))

        if not run.finished:
            run.keep_template(save)
            state = run.state(create, (), functools.partial(shardings, mesh=mesh))
            steps = loop.train(config, heads.objective(spec, config), mesh, state, batches, run.start)
            run.export(run.follow("State model", state, steps).exported, save)
    print(f"The state model is finished: {workdir / 'model'}")
