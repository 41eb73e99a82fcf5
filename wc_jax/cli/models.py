"""From a command's options to the program that its clients run."""

import dataclasses
from pathlib import Path

from data_pipeline.recordings import Recordings
from wc_jax.cli import sources
from wc_jax.client.conditions import FieldMode
from wc_jax.client.program import Program, Weights
from wc_jax.errors import InputError
from wc_jax.models.transformer import as_bits
from wc_jax.weights import bundle, state_bundle
from wc_jax.weights.bundle import Bundle


def open_inputs(model: str, data: str | Path, autoencoder: str | None = None) -> tuple[Bundle, Recordings]:
    """A model that clients can run, with another `autoencoder` if one is named, and recordings of its game."""
    found, recordings = bundle.load(model), Recordings.open(bundle.locate(data))
    if not found.spec.block_causal:
        raise InputError(f"{model}: is from stage {found.spec.stage}, which is not causal; use one from stage 3 or 4")
    found.require_game(model, recordings.game, data)
    if autoencoder:
        other = sources.autoencoder(autoencoder, found.autoencoder.config.size)
        if other.fingerprint != found.autoencoder.fingerprint:
            raise InputError(f"--autoencoder: {autoencoder} has another latent space than {model}; leave it out")
        found = dataclasses.replace(found, autoencoder=other)
    return found, recordings


def open_program(
    model: Bundle, state_model: str | None, states: str, scene: str, field: FieldMode = "on", players: int = 0
) -> tuple[Program, Weights]:
    """With `players`, a round has that many slots instead of the game's number."""
    predicted, shares_scene = states == "predicted", scene == "on" and model.spec.sampling.bank > 0
    game = dataclasses.replace(model.spec.game, players=players or model.spec.game.players)
    if predicted and game.movement is None:
        raise InputError(f"--states: {game.name} has no movement rule to predict by; pass --states recorded")
    program = Program(dataclasses.replace(model.spec, game=game), None, predicted, shares_scene, field)
    if not (predicted or shares_scene):
        return program, Weights(as_bits(model.params), model.prompt)
    heads = state_bundle.load(state_model or state_bundle.DEFAULT, model)
    program = dataclasses.replace(program, heads=dataclasses.replace(heads.spec, game=game))
    return program, Weights(as_bits(model.params), model.prompt, heads.params)
