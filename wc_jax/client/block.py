"""The frames that a client keeps, as a pytree of fixed shapes, and the generation of its next block from them."""

import dataclasses
from collections.abc import Callable

import chex
import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Bool

from wc_jax.arrays import Array, Latents
from wc_jax.client import carrying, denoising
from wc_jax.client.carrying import Prefill
from wc_jax.client.window import Memory, Shown, SlidingWindow
from wc_jax.models.generator import Generator
from wc_jax.models.spec import ModelSpec
from wc_jax.world.controls import Controls
from wc_jax.world.frames import Frames, PlayerInfo, Window, concatenate, take
from wc_jax.world.table import PlayerTable, with_history


class Context(flax.struct.PyTreeNode):
    """What a client carries from one block to the next for its generator."""

    info: PlayerInfo
    key: Array
    blocks: Array  # The next block's number on the session's clock.
    kept: Array  # The number of blocks that it has generated and kept.
    restarts: Array  # The number of blocks that were dropped because they were not finite.
    first: Frames  # Frame 0.
    recent: Frames  # Oldest first. Copies of frame 0 fill the room that is not used yet.
    latest: Frames  # The last block, as it was published and shown.


class PlayerInputs(flax.struct.PyTreeNode):
    """A client's inputs for its own next frames."""

    controls: Controls
    visible: Bool[Array, "F P"]  # The closed loop ignores it, and judges visibility from depth.
    recorded: Array = None  # The recording's latents, which only the ablation with recorded memory is given.


def _frames(spec: ModelSpec, info: PlayerInfo, latents: jax.Array, inputs: PlayerInputs, table: PlayerTable) -> Frames:
    return Frames(latents, inputs.controls, table.states[:, info.slot].camera(spec.game), table, inputs.visible)


def start(
    spec: ModelSpec, info: PlayerInfo, latent: jax.Array, inputs: PlayerInputs, table: PlayerTable, *, seed: int
) -> Context:
    """Returns the context at frame 0, which `latent`, `inputs` and `table` describe."""
    chex.assert_shape(latent, (1, *spec.latent_shape))
    first = _frames(spec, info, latent, inputs, with_history(spec.game, table))
    return Context(
        info,
        key=jax.random.fold_in(jax.random.key(seed), info.slot),
        blocks=jnp.zeros((), int),
        kept=jnp.zeros((), int),
        restarts=jnp.zeros((), int),
        first=first,
        recent=take(first, jnp.zeros(spec.kept_frames, int)),
        latest=take(first, jnp.zeros(spec.block, int)),
    )


@dataclasses.dataclass(frozen=True)
class NextBlock:
    """A client's next block, with its window and its noise."""

    spec: ModelSpec
    bind: Callable[..., Generator]  # `conditions.bind`, with the model given.
    rule: SlidingWindow
    context: Context
    target: Frames
    shown: Shown  # As a batch of one.
    noise: jax.Array

    @classmethod
    def of(
        cls,
        spec: ModelSpec,
        bind: Callable[..., Generator],
        rule: SlidingWindow,
        context: Context,
        inputs: PlayerInputs,
        table: PlayerTable,
        memory: Memory | None,
    ) -> "NextBlock":
        """Returns the block after `context`, given the client's `inputs` and the `table` that all have published."""
        chex.assert_tree_shape_prefix((inputs, table), (spec.block,))
        table = with_history(spec.game, table, context.latest.players)
        target = _frames(spec, context.info, jnp.zeros((spec.block, *spec.latent_shape)), inputs, table)
        noise = rule.noise(context.key, context.blocks, spec.latent_shape)
        recent = take(context.recent, slice(-rule.room, None))
        held = jnp.minimum(spec.block * context.kept, rule.room)
        shown = rule.show(Window(context.info, context.first), recent, target, held, noise, memory)
        shown = shown._replace(window=take(shown.window, None), timesteps=shown.timesteps[None])
        return cls(spec, bind, rule, context, target, shown, noise.steps[None])

    def _bound(self, window: Window, anchor: jax.Array) -> Generator:
        return self.bind(window, denoising.context_of(self.shown), anchor=anchor, only=self.shown.position)

    def prefill(self) -> Prefill:
        """Returns the work on the context, which every version of this block can share."""
        return carrying.anew(self.bind, self.shown)[1].at_rest()

    def carried_on(self, earlier: Prefill, is_due: jax.Array) -> Prefill:
        """Returns that work from the `earlier` block's, unless a new prefill `is_due`."""
        kept = self.context.kept
        return carrying.carried_on(self.bind, self.rule, self.shown, earlier.in_use(), kept, is_due).at_rest()

    def draft(
        self, prefill: Prefill | None = None, retest: Callable[[jax.Array], jax.Array] | None = None
    ) -> tuple[Context, Prefill]:
        """Generates the block. Returns the context with it as its `latest`, and the prefill, whose cache it has used.

        `retest` returns who is visible [K, P] in the first step's prediction, for the later steps of a distilled model.
        """
        window, _, position, _ = self.shown
        if prefill is None:
            generator, prefill = carrying.anew(self.bind, self.shown)
        else:
            prefill = prefill.in_use()
            generator = self._bound(window, prefill.anchor)

        def revise(estimate: Latents) -> Generator:
            assert retest is not None
            visible = jax.lax.dynamic_update_slice_in_dim(window.frames.visible, retest(estimate[0])[None], position, 1)
            return self._bound(window.replace(frames=window.frames.replace(visible=visible)), prefill.anchor)

        solve = denoising.block_solver(self.spec)
        revises = retest and self.spec.distilled
        latents, _, cache = denoising.denoise(generator, prefill.cache, solve, self.noise, revise if revises else None)
        context = self.context
        latest = self.target.replace(latents=latents[0])
        recent = concatenate(take(context.recent, slice(self.spec.block, None)), latest)
        context = context.replace(blocks=context.blocks + 1, kept=context.kept + 1, recent=recent, latest=latest)
        return context, prefill._replace(cache=cache).at_rest()
