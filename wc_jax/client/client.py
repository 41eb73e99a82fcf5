"""A whole client as pure functions, cut at the places where it talks to its peers. A driver only carries messages.

For each block, a driver calls these in order:

    hear       with the others' tallies, if the players fight
    publish    and then exchanges the players' states
    retrieve   and then fetches those frames from their owners
    prefill    if the client carries its KV cache, and keeps the result in its state
    generate   and then exchanges the bank updates
    receive

A person may change its controls while a block is on screen. So `publish` is `review` and then `plan`, and `generate` is
`draft` and then `commit`. A driver can repeat `plan` and `draft` from the same state, and commit only the last version.
It calls all of them on `opening.client_at(client, index)`.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from wc_jax.arrays import Array, Params
from wc_jax.client import block, closed_loop, fighting, idle, scene, view_geometry
from wc_jax.client.block import Context, NextBlock, PlayerInputs
from wc_jax.client.carrying import Prefill
from wc_jax.client.depths import DepthCache
from wc_jax.client.scene import BankUpdate, SceneState
from wc_jax.client.window import Memory, SlidingWindow
from wc_jax.models.conditions import FieldMode, bind, window_conditions
from wc_jax.models.spec import ModelSpec
from wc_jax.models.state.spec import StateSpec
from wc_jax.world import retrieval
from wc_jax.world.bank import NOTHING
from wc_jax.world.floor import Floor
from wc_jax.world.frames import Frames, PlayerInfo, Window, concatenate
from wc_jax.world.table import PlayerTable


class Weights(NamedTuple):
    """All the weights that a client needs. Clients on one device share them."""

    generator: Params
    prompt: Array = None  # If the model has cross-attention.
    state: PyTree = None  # The weights of the state model and the depth head.
    floors: Floor | None = None


class ClientState(NamedTuple):
    """All that a client carries from one block to the next. Its shapes never change."""

    context: Context
    depths: DepthCache | None = None
    loop: closed_loop.ClosedLoopState | None = None
    scene: SceneState | None = None
    fight: fighting.Fight | None = None
    prefill: Prefill | None = None  # If the client carries its KV cache.


class Draft(NamedTuple):
    """A version of the next block, which has not yet become part of the past."""

    context: Context  # With the block as its `latest`.
    ahead: view_geometry.ViewGeometry | None  # The block's geometry, in the closed loop.
    victims: Array = None  # Whom it hits in each video frame, if the players fight.
    prefill: Prefill | None = None  # With the cache as the denoising has left it, if the client carries that.


def _is_finite(tree: PyTree) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _restarted(before: Context, after: Context) -> Context:
    """Returns the last good context, advanced in time and in the player table. The video stands still for a block."""
    still = jnp.broadcast_to(before.latest.latents[-1], after.latest.latents.shape)
    latest = after.latest.replace(latents=still)
    return before.replace(blocks=after.blocks, restarts=before.restarts + 1, latest=latest)


@dataclasses.dataclass(frozen=True)
class Client:
    """What a client does, without weights or state. It is hashable, so it can be a static argument of `jax.jit`."""

    spec: ModelSpec
    state_spec: StateSpec | None = None  # Both `predicts_states` and `shares_scene` need it.
    _: dataclasses.KW_ONLY
    predicts_states: bool = False  # Whether it runs the closed loop, or publishes the states that it is given.
    shares_scene: bool = False
    field: FieldMode = "on"
    memory: scene.MemoryRule | retrieval.Rule = "on"

    @property
    def _rule_name(self) -> str:
        """The rule of retrieval that it has been given by name, or else its model's."""
        return str(self.memory) if self.memory in retrieval.RULES else self.spec.sampling.retrieval

    @property
    def retrieves(self) -> bool:
        """Whether it looks for a memory block."""
        return self.shares_scene

    @property
    def carries(self) -> bool:
        """Whether it carries its KV cache from block to block."""
        return self.spec.carries_cache

    @property
    def fights(self) -> bool:
        """Whether the game's combat rule says who is alive. Given states say that themselves."""
        return self.predicts_states and self.spec.game.combat is not None

    @property
    def window(self) -> SlidingWindow:
        """The rule that says what its generator is shown."""
        return SlidingWindow(self.spec, self.spec.sampling.recent)

    def start(
        self,
        weights: Weights,
        info: PlayerInfo,
        latent: jax.Array,
        inputs: PlayerInputs,
        table: PlayerTable,
        *,
        owners: int,
        seed: int,
    ) -> ClientState:
        """Returns the state of one of `owners` clients at frame 0, which `latent`, `inputs` and `table` describe."""
        sampling = self.spec.sampling
        state = ClientState(block.start(self.spec, info, latent, inputs, table, seed=seed))
        if self.state_spec:
            depth_of = functools.partial(self.state_spec.depth, weights.state)
            depths = DepthCache.start(depth_of, latent, recent=sampling.recent, block=self.spec.block)
            state = state._replace(depths=depths)
        if self.state_spec and self.predicts_states:
            loop = closed_loop.start(
                self.state_spec, weights.state, state.context, recent=sampling.recent, floors=weights.floors
            )
            state = state._replace(loop=loop, fight=fighting.start(self.spec, depths, loop) if self.fights else None)
        if self.state_spec and self.shares_scene:
            empty = scene.start(state.context, owners=owners, bound=sampling.bank, grid=self.state_spec.depth_grid)
            state = state._replace(scene=empty)
        return state._replace(prefill=self._blank_prefill(weights, state)) if self.carries else state

    def _blank_prefill(self, weights: Weights, state: ClientState) -> Prefill:
        latest = state.context.latest
        inputs = PlayerInputs(latest.controls, latest.visible)
        memory = (scene.latest_block(state.context), jnp.array(False)) if self.shares_scene else None
        next_block, _ = self._next_block(weights, state, inputs, latest.players.replace(history=None), memory)
        return Prefill.blank(lambda: next_block.prefill()._replace(memory=memory))

    def _seen_depth(self, depths: DepthCache) -> tuple[jax.Array, jax.Array]:
        return depths.seen()

    def _reviewed(self, recent: Frames, loop: closed_loop.ClosedLoopState, depths: DepthCache) -> Frames:
        return closed_loop.reviewed(self.spec.game, recent, loop, self._seen_depth(depths)[1])

    def hear(self, state: ClientState, heard: fighting.Heard) -> ClientState:
        """Returns the state after the hits that the others claim. The player may have died, or respawned."""
        assert state.fight and state.depths and state.loop
        fight = fighting.hear(self.spec, state.context, state.fight, heard)
        context, depths, loop = fighting.after_hearing(fight, state.context, state.depths, state.loop)
        return state._replace(context=context, depths=depths, loop=loop, fight=fight)

    def review(self, state: ClientState) -> ClientState:
        """Returns the state with what the closed loop has learnt from the last block's depth."""
        context, depths, loop, *_ = state
        if depths is None or loop is None:
            return state
        game = self.spec.game
        first_depth, depth = self._seen_depth(depths)
        first = context.first.replace(visible=view_geometry.visible(game, loop.first, first_depth))
        context = context.replace(first=first, recent=self._reviewed(context.recent, loop, depths))
        return state._replace(context=context, loop=closed_loop.with_walls(game, loop, depth[-self.spec.block :]))

    def plan(self, state: ClientState, own: PlayerTable) -> tuple[ClientState, PlayerTable]:
        """Returns the new state, and the client's rows of the player table for the next block.

        The rows are `own`, with the player's states filled in if the client runs the closed loop.
        """
        if self.state_spec is None or state.loop is None:
            return state, own
        if state.fight:
            own = fighting.as_played(state.fight, state.context, own)
        loop, own = closed_loop.publish(self.state_spec, state.context, state.loop, own)
        return state._replace(loop=loop), own

    def publish(self, state: ClientState, own: PlayerTable) -> tuple[ClientState, PlayerTable]:
        """Returns the `plan` that follows a `review`."""
        return self.plan(self.review(state), own)

    def retrieve(self, state: ClientState, own: PlayerTable) -> retrieval.Choice:
        """Picks the memory for the next block, given the rows `own` that `publish` has returned."""
        assert state.scene is not None and state.depths is not None
        game = self.spec.game
        rule = self.memory if callable(self.memory) else retrieval.RULES[self._rule_name]
        return rule(game, state.scene.bank, scene.query(game, state.context, state.depths, own.states.camera(game)))

    def _next_block(
        self, weights: Weights, state: ClientState, inputs: PlayerInputs, table: PlayerTable, memory: Memory | None
    ) -> tuple[NextBlock, view_geometry.ViewGeometry | None]:
        """Returns the next block, and in the closed loop its geometry, from which follows who is visible."""
        ahead = None
        if state.depths and state.loop:
            _, depth = self._seen_depth(state.depths)
            ahead, visible = closed_loop.look_ahead(self.spec.game, state.context, state.loop, depth, table)
            inputs = inputs.replace(visible=visible)
        if state.fight:
            inputs = inputs.replace(controls=fighting.as_controlled(state.fight, inputs.controls))
        bound = functools.partial(bind, self.spec, weights.generator, weights.prompt, field=self.field)
        return NextBlock.of(self.spec, bound, self.window, state.context, inputs, table, memory), ahead

    def prefill_is_due(self, state: ClientState) -> jax.Array:
        """Returns whether the next block has a new prefill, and so a new memory. Clients take turns with theirs."""
        if not (self.carries and state.prefill):
            return jnp.array(True)
        context = state.context
        has_turn = (context.blocks + context.info.slot) % self.spec.sampling.prefill_every == 0
        return has_turn | state.prefill.is_stale(context.kept)

    def prefill(
        self, weights: Weights, state: ClientState, inputs: PlayerInputs, table: PlayerTable, memory: Memory | None
    ) -> Prefill:
        """Returns the work that all drafts of the next block can share. Without it, `draft` does that work too."""
        if not (self.carries and state.prefill):
            return self._next_block(weights, state, inputs, table, memory)[0].prefill()
        is_due = self.prefill_is_due(state)
        memory = jax.tree.map(functools.partial(jnp.where, is_due), memory, state.prefill.memory)
        next_block, _ = self._next_block(weights, state, inputs, table, memory)
        return next_block.carried_on(state.prefill, is_due)._replace(memory=memory)

    def draft(
        self,
        weights: Weights,
        state: ClientState,
        inputs: PlayerInputs,
        table: PlayerTable,
        memory: Memory | None,
        prefill: Prefill | None = None,
    ) -> Draft:
        """Generates a version of the next block, from its own `inputs` and the `table` that all have published."""
        memory = prefill.memory if prefill and self.carries else memory
        next_block, ahead = self._next_block(weights, state, inputs, table, memory)

        def retest(latents: jax.Array) -> jax.Array:
            assert self.state_spec and ahead
            return view_geometry.visible(self.spec.game, ahead, self.state_spec.depth(weights.state, latents))

        context, prefill = next_block.draft(prefill, retest if ahead else None)
        draft = Draft(context, ahead, prefill=prefill if self.carries else None)
        if state.fight and state.loop and ahead:
            return draft._replace(victims=fighting.victims(self.spec, state.fight, context, state.loop, ahead))
        return draft

    def _is_idle(self, before: Context, after: Context) -> jax.Array:
        return idle.is_idle(self.spec, before, after)

    def commit(
        self, weights: Weights, state: ClientState, draft: Draft, recorded: jax.Array | None = None
    ) -> tuple[ClientState, BankUpdate | None]:
        """Makes a draft part of the past. Returns the new state, and the bank update if the client shares the scene.

        A block that is idle or not finite is neither stored nor published. `recorded` is as in `PlayerInputs`.
        """
        context, ahead, victims, prefill = draft
        _, depths, loop, _, fight, _ = state
        is_idle = jnp.array(False)
        if self.state_spec and loop and ahead:
            loop = closed_loop.correct(self.state_spec, weights.state, context, loop, ahead)
            if self.state_spec.tracking.steady:
                is_idle = self._is_idle(state.context, context)
                context = idle.with_context_of(state.context, context, is_idle)
        if self.state_spec and depths:
            depths = depths.add(functools.partial(self.state_spec.depth, weights.state), context.latest.latents)

        # Latents travel as float16, so they must fit that too.
        finite = _is_finite((context.latest.latents.astype(jnp.float16), loop and (loop.corrected, loop.body)))
        restarted = ClientState(_restarted(state.context, context), state.depths, state.loop)
        new = jax.tree.map(lambda a, b: jax.lax.select(finite, a, b), ClientState(context, depths, loop), restarted)
        new = new._replace(fight=fight and fighting.with_hits(fight, victims), prefill=prefill or state.prefill)
        if state.scene is None:
            return new, None
        stored = new.context
        if self.memory == "recorded":
            stored = stored.replace(latest=stored.latest.replace(latents=recorded))
        scene_state, update = scene.store(
            self.spec.game,
            state.scene,
            stored,
            new.depths,
            keep=finite & ~is_idle,
            keeps_first=self._rule_name == "first",
        )
        return new._replace(scene=scene_state), update

    def generate(
        self, weights: Weights, state: ClientState, inputs: PlayerInputs, table: PlayerTable, memory: Memory | None
    ) -> tuple[ClientState, BankUpdate | None]:
        """Returns the `commit` of the first `draft`."""
        draft = self.draft(weights, state, inputs, table, memory, state.prefill if self.carries else None)
        return self.commit(weights, state, draft, inputs.recorded)

    def receive(self, state: ClientState, slots: jax.Array, updates: BankUpdate) -> ClientState:
        """Applies the bank `updates` [owners, ...] of the players in `slots`, the client's own among them."""
        assert state.scene is not None
        if self.memory == "own":
            own = jnp.where(slots == state.context.info.slot, updates.entry.block, NOTHING)
            updates = updates.replace(entry=updates.entry.replace(block=own))
        return state._replace(scene=scene.receive(self.spec.game, state.scene, state.context, slots, updates))

    def inspect(self, weights: Weights, state: ClientState) -> tuple[jax.Array | None, jax.Array | None]:
        """Returns the last block's field [K, h, w, channels] and its predicted depth [KV, rows, columns].

        The field is the one that the first denoising step was given. Either is None if the client has none.
        """
        context = state.context
        window = Window(context.info, concatenate(context.first, context.latest))
        field = window_conditions(
            self.spec, weights.generator, window, context.first.latents, anchor=None, field=self.field
        ).field
        depth = None if state.depths is None else jax.lax.collapse(state.depths.recent[-self.spec.block :], 0, 2)
        return None if field is None else field[-self.spec.block :], depth
