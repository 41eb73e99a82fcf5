"""From windows to a generator that is ready to denoise them. Training and clients both go through here."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from wc_jax import geometry
from wc_jax.models.conditioner import Conditions
from wc_jax.models.generator import Generator
from wc_jax.models.layers import Params
from wc_jax.spec import ModelSpec
from wc_jax.world.details import body_details, ray_details
from wc_jax.world.field import player_field
from wc_jax.world.frames import Window
from wc_jax.world.tokens import player_features

FieldMode = Literal["on", "off", "dropped", "ungated"]
"""`off` is an empty field, and `dropped` removes the injector's biases too. `ungated` shows players through walls."""


def round_floats(tree: Any) -> Any:
    return jax.tree.map(lambda x: geometry.round_bf16(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


def _conditions(spec: ModelSpec, params: Params, window: Window, anchor: jax.Array | int | None) -> Conditions:
    options, seat = spec.conditioning, window.seat
    frames = round_floats(window.frames) if options.round_inputs else window.frames
    controls, rays, field = frames.controls, None, None
    if anchor is not None:
        if options.ray_anchor == "map":
            origin = jnp.eye(4).at[:3, 3].set(jnp.array([m.centre for m in spec.game.maps])[seat.map_id])
        else:
            origin = frames.cameras[anchor]
        rays = geometry.plucker_rays(frames.cameras, controls.tans, origin, spec.token_grid, options.ray_unit)
        if spec.generator.ray_details:
            details = ray_details(spec.game, frames, seat.slot, origin, spec.token_grid, options.ray_unit)
            rays = jnp.concatenate([rays, details], -1)
    if spec.generator.injector_hidden:
        build = functools.partial(player_field, grid=spec.token_grid, block_causal=spec.block_causal)
        weapons = params["state_injector"]["weapon_embedding"]
        field = build(spec.game, options.field, frames.players, frames.visible, seat.teams, seat.slot, weapons)
    turns = jnp.clip(controls.turns, -1, 1) if options.clip_turns else controls.turns
    given = Conditions(controls.buttons, turns, controls.weapon, controls.signals, rays, field, prompt=None)
    if spec.generator.body_hidden:
        given = given.replace(bodies=body_details(spec.game, options.field, frames, seat, spec.token_grid))
    if not spec.generator.state_hidden:
        return given
    features = player_features(spec.game, options.field, options.ray_unit, frames, seat)
    return given.replace(players=(features, frames.players.weapons))


def bind(
    spec: ModelSpec,
    params: Params,
    prompt: jax.Array | None,
    batch: Window,
    anchor: jax.Array | int | None = 0,
    field: FieldMode = "on",
    crop: Callable[[jax.Array], jax.Array] = lambda x: x,
) -> Generator:
    """The generator for a batch of windows. Rays are anchored at frame `anchor`, and left out if that is None."""
    if field == "ungated":
        batch = batch.replace(frames=batch.frames.replace(visible=jnp.ones_like(batch.frames.visible)))
    given = jax.vmap(lambda window: _conditions(spec, params, window, anchor))(batch)
    fields = {"off": jax.tree.map(jnp.zeros_like, given.field), "dropped": None}
    given = given.replace(prompt=prompt, field=fields.get(field, given.field)).cropped(crop)
    given = given.replace(bodies=None) if field in fields else given
    return Generator.bind(spec.generator, len(spec.game.weapons), params, given, spec.conditioning.field_on_context)
