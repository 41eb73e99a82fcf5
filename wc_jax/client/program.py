"""A whole client as pure functions, cut at the places where it talks to its peers. A driver only carries messages.

announce -> everyone's columns -> request -> the owner's block -> generate -> everyone's notices -> receive
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from wc_jax.client import block, closed_loop, scene
from wc_jax.client.block import Client, Inputs
from wc_jax.client.conditions import FieldMode
from wc_jax.client.depths import Depths
from wc_jax.client.scene import Scene
from wc_jax.client.window import Remembered
from wc_jax.models.layers import Params
from wc_jax.spec import ModelSpec
from wc_jax.state_spec import StateSpec
from wc_jax.world.bank import NOTHING, Retrieval
from wc_jax.world.frames import Seat, state_cameras
from wc_jax.world.table import PlayerTable


class Weights(NamedTuple):
    generator: Params
    prompt: Any = None
    heads: Any = None  # Of the state model and the depth head.


class State(NamedTuple):
    client: Client
    depths: Depths | None = None
    senses: closed_loop.Senses | None = None
    scene: Scene | None = None


def _finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _restarted(before: Client, after: Client) -> Client:
    """Keeps the last good context. Time and the player table go on, and the picture stands still for a block."""
    still = jnp.broadcast_to(before.latest.latents[-1], after.latest.latents.shape)
    latest = after.latest.replace(latents=still)
    return before.replace(blocks=after.blocks, restarts=before.restarts + 1, latest=latest)


@dataclasses.dataclass(frozen=True)
class Program:
    spec: ModelSpec
    heads: StateSpec | None = None  # Needed for either of the next two.
    predicted: bool = False  # Whether it closes the loop, or publishes the states that it is fed.
    shares_scene: bool = False
    field: FieldMode = "on"
    memory: scene.MemoryRule = "on"

    def is_opening(self, index: int) -> bool:
        return index < self.spec.sampling.opening_blocks

    def start(
        self,
        weights: Weights,
        owners: int,
        seed: int,
        seat: Seat,
        latent: jax.Array,
        inputs: Inputs,
        table: PlayerTable,
    ) -> State:
        """One of `owners` clients at frame 0. The last three arguments cover that one frame."""
        sampling, client = self.spec.sampling, block.start(self.spec, seed, seat, latent, inputs, table)
        if self.heads is None:
            return State(client)
        return State(
            client,
            Depths.start(functools.partial(self.heads.depth, weights.heads), latent, sampling.recent),
            closed_loop.start(self.heads, weights.heads, sampling.recent, client) if self.predicted else None,
            scene.start(client, owners, sampling.bank, self.heads.depth_grid) if self.shares_scene else None,
        )

    def announce(self, opening: bool, state: State, own: PlayerTable) -> tuple[State, PlayerTable]:
        """The client's column of the table for the next block, given the one that its control source made."""
        if self.heads is None or state.depths is None or state.senses is None:
            return state, own
        client, senses = closed_loop.review(self.spec.game, state.client, state.senses, state.depths, opening)
        senses, own = closed_loop.publish(self.heads, client, senses, own)
        return state._replace(client=client, senses=senses), own

    def request(self, state: State, own: PlayerTable) -> Retrieval:
        assert state.scene is not None and state.depths is not None
        game = self.spec.game
        return scene.request(
            game, state.scene, state.client, state.depths, state_cameras(game, own.states), self.memory == "least"
        )

    def generate(
        self,
        weights: Weights,
        opening: bool,
        state: State,
        inputs: Inputs,
        table: PlayerTable,
        memory: tuple[Remembered, jax.Array] | None,
    ) -> tuple[State, scene.Notice | None]:
        """Generates the block. One that is not finite is neither stored nor published."""
        step: Callable = functools.partial(
            block.step, self.spec, weights.generator, weights.prompt, memory=memory, opening=opening, field=self.field
        )
        client, depths, senses, _ = state
        if self.heads and depths and senses:
            depth = depths.of_recent(opening)
            client, senses = closed_loop.step(self.heads, weights.heads, step, client, senses, depth, inputs, table)
        else:
            client = step(client, inputs, table)
        if self.heads and depths:
            depths = depths.add(functools.partial(self.heads.depth, weights.heads), client.latest.latents)
        # Latents travel as float16, so they must fit that too.
        good = _finite((client.latest.latents.astype(jnp.float16), senses and senses.known))
        new, old = State(client, depths, senses), state._replace(client=_restarted(state.client, client), scene=None)
        new = jax.tree.map(lambda a, b: jax.lax.select(good, a, b), new, old)
        if state.scene is None:
            return new, None
        shelved = new.client
        if self.memory == "recorded":
            shelved = shelved.replace(latest=shelved.latest.replace(latents=inputs.recorded))
        stored, notice = scene.store(self.spec.game, state.scene, shelved, new.depths, good)
        return new._replace(scene=stored), notice

    def receive(self, state: State, slots: jax.Array, notices: scene.Notice) -> State:
        assert state.scene is not None
        if self.memory == "own":
            own = jnp.where(slots == state.client.seat.slot, notices.entry.block, NOTHING)
            notices = notices.replace(entry=notices.entry.replace(block=own))
        return state._replace(scene=scene.receive(self.spec.game, state.scene, state.client, slots, notices))
