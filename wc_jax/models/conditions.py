"""Turns windows into the generator's conditions, with their Plücker rays and their player state field."""

from typing import Literal

import chex
import jax
import jax.numpy as jnp

from wc_jax.arrays import Latents, Params
from wc_jax.models.conditioning import StateInjector
from wc_jax.models.extensions.hook import WindowView
from wc_jax.models.extensions.select import hook_for
from wc_jax.models.generator import Generator
from wc_jax.models.inputs import Conditions
from wc_jax.models.spec import ModelSpec
from wc_jax.world import geometry
from wc_jax.world.field import player_field
from wc_jax.world.frames import Tree, Window

FieldMode = Literal["on", "off", "dropped", "ungated"]
"""How the player state field is drawn. All modes but `on` are ablations.

`off` is an empty field, `dropped` removes the injector's biases too, and `ungated` shows players through walls.
"""


def round_floats(tree: Tree) -> Tree:
    """Rounds every float in `tree` to bfloat16's precision, as the released model's inputs were in its training."""
    return jax.tree.map(lambda x: geometry.round_bf16(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


def window_conditions(
    spec: ModelSpec,
    params: Params,
    window: Window,
    context: jax.Array,
    *,
    anchor: jax.Array | int | None,
    field: FieldMode,
) -> Conditions:
    """Returns the conditions of one window, without a prompt. `bind` explains the options."""
    config = spec.conditioning
    frames = window.frames.replace(latents=None)
    if config.round_inputs:
        frames, context = round_floats((frames, context))
    if field == "ungated":
        frames = frames.replace(visible=jnp.ones_like(frames.visible))
    controls = frames.controls
    turns = jnp.clip(controls.turns, -1, 1) if config.clip_turns else controls.turns
    conditions = Conditions(controls.buttons, turns, controls.weapon, controls.signals, rays=None, field=None)

    extent = jnp.asarray(spec.map_extents)[window.info.map_id]
    centre = jnp.array([m.centre for m in spec.game.maps])[window.info.map_id]
    unit: jax.Array | float = config.ray_unit
    if config.ray_anchor == "extent":
        centre = extent.mean(0).at[2].add(spec.game.eye_height)
        unit = jnp.maximum((extent[1] - extent[0]).max() / 4, spec.game.body_width)
    origin = None
    if anchor is not None:
        origin = jnp.eye(4).at[:3, 3].set(centre)
        if config.ray_anchor == "window":
            origin = jnp.asarray(anchor if jnp.ndim(anchor) else window.frames.cameras[anchor])
            origin = round_floats(origin) if config.round_inputs else origin
        rays = geometry.plucker_rays(frames.cameras, controls.tan_half_fov, origin, spec.token_grid, unit)
        conditions = conditions.replace(rays=rays)

    shows_players = field in ("on", "ungated")
    if spec.generator.injector_hidden and field != "dropped":
        drawn = player_field(
            spec.game,
            config.field,
            frames.players,
            frames.visible,
            window.info,
            weapon_embedding=StateInjector.weapon_embedding(params),
            grid=spec.token_grid,
            causal_block=spec.causal_block,
        )
        conditions = conditions.replace(field=drawn if shows_players else jnp.zeros_like(drawn))

    view = WindowView(
        game=spec.game,
        config=config,
        clock=spec.clock,
        grid=spec.token_grid,
        extent=extent,
        centre=centre,
        ray_unit=unit,
        causal_block=spec.causal_block,
        info=window.info,
        frames=frames,
        context=context,
        anchor=origin,
        shows_players=shows_players,
    )
    return hook_for(spec.generator).inputs(conditions, view)


def bind(
    spec: ModelSpec,
    params: Params,
    prompt: jax.Array | None,
    batch: Window,
    context: Latents,
    *,
    anchor: jax.Array | int | None = 0,
    field: FieldMode = "on",
    only: jax.Array | None = None,
) -> Generator:
    """Returns the generator for a batch of windows.

    Args:
        spec: The model.
        params: Its weights.
        prompt: The embedded prompt, if the model has cross-attention.
        batch: Windows, with B in front of every array. Their own latents are not read.
        context: The latents of their first frames, as the generator is given them.
        anchor: The camera to which rays are relative, as [4, 4], [B, 4, 4] or a frame. With None there are no rays.
        field: Whether the player state field is drawn as usual, or as one of the ablations.
        only: As in `Conditions`.
    """
    chex.assert_tree_shape_prefix(batch.frames.replace(latents=None), batch.frames.visible.shape[:2])

    def of_window(window: Window, context: jax.Array, anchor: jax.Array | int | None) -> Conditions:
        return window_conditions(spec, params, window, context, anchor=anchor, field=field)

    conditions = jax.vmap(of_window, (0, 0, 0 if getattr(anchor, "ndim", 0) == 3 else None))(batch, context, anchor)
    return Generator.bind(
        spec.generator,
        len(spec.game.weapons),
        params,
        conditions.replace(prompt=prompt, only=only),
        field_on_context=spec.conditioning.field_on_context,
    )
