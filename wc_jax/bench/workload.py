"""What the benchmark times: a client with its weights, and synthetic views and memory banks for it."""

import dataclasses
import functools
from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Params
from wc_jax.client.client import Client, Weights
from wc_jax.data.made_up import ROOM, walks
from wc_jax.game import COUNTER_STRIKE, DEATHMATCH, DOOM, Game
from wc_jax.models import presets, serving
from wc_jax.models.autoencoders.autoencoder import Autoencoder, AutoencoderConfig
from wc_jax.models.autoencoders.tae import TinyVae
from wc_jax.models.quantized import Format
from wc_jax.models.random_weights import random_params
from wc_jax.models.spec import ModelSpec
from wc_jax.models.state.cells import CellTable
from wc_jax.models.state.spec import StateConfig, StateSpec
from wc_jax.training.feeding.stand_ins import PROMPT_ROWS
from wc_jax.world import geometry
from wc_jax.world.bank import DepthShape, Entry, MemoryBank
from wc_jax.world.players import PlayerState

_CELLS = 1860  # The place head's cells in the released state model.


class Workload(flax.struct.PyTreeNode):
    """A client with its weights and its autoencoder."""

    client: Client = flax.struct.field(pytree_node=False)
    weights: Weights
    autoencoder: Autoencoder

    @property
    def spec(self) -> ModelSpec:
        """The generator's spec."""
        return self.client.spec

    def changed(self, clients: int, precision: str | None, prefill_every: int | None = None) -> "Workload":
        """Returns a copy with slots for that many `clients`, no opening blocks, and any other settings."""
        spec = self.spec.sampled(opening_blocks=0, prefill_every=prefill_every)
        state_spec = self.client.state_spec
        game = dataclasses.replace(spec.game, players=max(spec.game.players, clients))
        generator = dataclasses.replace(spec.generator, dtype=precision or spec.generator.dtype)  # type: ignore[arg-type]
        spec = dataclasses.replace(spec, game=game, generator=generator)
        client = dataclasses.replace(
            self.client, spec=spec, state_spec=state_spec and dataclasses.replace(state_spec, game=game)
        )
        return dataclasses.replace(self, client=client)


def of_preset(
    name: str, precision: str | None, *, eight_bits: Format | None = None, draw: Callable = random_params
) -> Workload:
    """Returns a preset's workload, with the weights that `draw` makes of their shapes in the form that clients take.

    `mid` is `paper` with a smaller generator and 6 x 10 tokens.
    """
    autoencoder: AutoencoderConfig
    if name == "doom":
        model = presets.DOOM
        state_spec = presets.DOOM_STATE
        game = DOOM
        autoencoder = presets.DOOM_AUTOENCODER
    elif name == "mini":
        model = presets.MINI
        state_spec = presets.DOOM_STATE
        game = DEATHMATCH
        autoencoder = presets.MINI_AUTOENCODER
    else:
        model = presets.MODELS.get(name, presets.PAPER)
        state_spec = StateConfig()
        game = COUNTER_STRIKE
        autoencoder = TinyVae()
    if name == "mid":
        sizes = dataclasses.replace(model.generator, dim=1536, heads=12, ffn_dim=7168, layers=4)
        model = dataclasses.replace(model, generator=sizes)
        autoencoder = TinyVae(size=(192, 320), dtype="float32" if jax.default_backend() == "cpu" else "bfloat16")
    world: dict = {
        "game": game,
        "latent_shape": autoencoder.latent_shape,
        "video_per_latent": autoencoder.video_per_latent,
    }
    spec = ModelSpec(**vars(model), stage=4, **world)
    cells = CellTable((256.0, 256.0, 64.0), tuple((0, *divmod(n, 43), 0) for n in range(_CELLS)))
    state_spec = dataclasses.replace(state_spec, tracking=state_spec.tracking.in_mode("steady"))
    state = StateSpec(**vars(state_spec), cells=cells, **world)
    text = spec.generator.text_dim
    sizes = dataclasses.replace(spec.generator, dtype=precision or spec.generator.dtype)  # type: ignore[arg-type]
    prompt = jax.random.normal(jax.random.key(0), (1, PROMPT_ROWS, text)) if text else None
    generator = serving.for_clients(sizes, draw(spec.param_shapes(), sizes.dtype), prompt, eight_bits=eight_bits)
    weights = Weights(generator, prompt, draw(state.param_shapes()))
    return Workload(
        Client(spec, state, predicts_states=True, shares_scene=True),
        weights,
        Autoencoder(autoencoder, draw(autoencoder.param_shapes())),
    )


def shapes_of_preset(name: str, precision: str | None, *, eight_bits: Format | None) -> Workload:
    """Returns `of_preset` with only the shapes of its weights."""

    def zeros(shapes: Params, dtype: str = "float32") -> Params:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, dtype), shapes)

    return jax.eval_shape(functools.partial(of_preset, name, precision, eight_bits=eight_bits, draw=zeros))


@functools.partial(jax.jit, static_argnums=(0, 2))
def room_views(game: Game, states: PlayerState, grid: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """Returns the cameras [..., 4, 4] and the depth [..., rows, columns] of `states` [...] in a grid of box rooms."""
    cameras = states.camera(game)
    pose = cameras[..., None, None, :3, :]
    rays = geometry.rotate(pose[..., :3], geometry.cell_rays(grid, np.array(game.tan_half_fov, np.float32)))
    return cameras, (jnp.abs(ROOM * (rays > 0) - pose[..., 3] % ROOM) / jnp.abs(rays)).min(-1)


def full_bank(game: Game, owners: int, places: int, shape: DepthShape) -> MemoryBank:
    """Returns a memory bank with room for `places` entries of each owner, filled with views from all over the map."""
    bank = MemoryBank.empty(owners, places, shape)
    frames, rows, columns = shape
    admit = jax.jit(MemoryBank.admit, static_argnums=1, donate_argnums=0)
    for block in range(places):
        entries = Entry(
            jnp.full(owners, block),
            *room_views(game, walks(owners, 4 * frames, seed=block)[:, :frames], (rows, columns)),
        )
        bank = admit(bank, game, entries, jnp.arange(owners))
    return bank
