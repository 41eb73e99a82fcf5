"""From a command's options to the program that its clients run, and to their controls."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from data_pipeline.recordings import Recordings
from data_pipeline.rounds import Round
from wc_jax.cli import sources
from wc_jax.client.conditions import FieldMode
from wc_jax.client.program import Program, Weights
from wc_jax.client.replay import Replay
from wc_jax.diffusion.schedule import even_steps
from wc_jax.errors import InputError
from wc_jax.game import BLOCK
from wc_jax.models.conditioner import without_padding
from wc_jax.models.frozen import as_bits, in_fp8
from wc_jax.weights import bundle, state_bundle
from wc_jax.weights.bundle import Bundle

_DEFAULT_SECONDS = 20


def open_model(model: str) -> Bundle:
    """One that clients can run."""
    found = bundle.load(model)
    if not found.spec.block_causal:
        raise InputError(f"{model}: is from stage {found.spec.stage}, which is not causal; use one from stage 3 or 4")
    return found


def with_steps(model: Bundle, steps: int | None) -> Bundle:
    """Returns `model` set to denoise in that many `steps`: evenly spaced ones if it is distilled, or else UniPC's."""
    spec = model.spec
    if steps in (None, spec.denoising_steps):
        return model
    assert steps is not None
    if spec.distilled or (steps == 1 and spec.block_causal):  # One step is the same in both samplers.
        spec = dataclasses.replace(spec, stage=4, schedule=dataclasses.replace(spec.schedule, steps=even_steps(steps)))
    elif steps == 1:
        raise InputError(f"--steps: a model from stage {spec.stage} takes 2 or more; raise it")
    else:
        spec = dataclasses.replace(spec, sampling=dataclasses.replace(spec.sampling, solver_steps=steps))
    return dataclasses.replace(model, spec=spec)


def open_inputs(model: str, data: str | Path, autoencoder: str | None = None) -> tuple[Bundle, Recordings]:
    """A model, with another `autoencoder` if one is named, and recordings of its game."""
    found, recordings = open_model(model), Recordings.open(bundle.locate(data))
    found.require_game(model, recordings.game, data)
    if autoencoder:
        other = sources.autoencoder(autoencoder, found.autoencoder.config.size)
        if other.fingerprint != found.autoencoder.fingerprint:
            raise InputError(f"--autoencoder: {autoencoder} has another latent space than {model}; leave it out")
        found = dataclasses.replace(found, autoencoder=other)
    return found, recordings


class Opened(NamedTuple):
    folder: str  # The model's.
    model: Bundle
    state_model: str | None  # The one that was named, or else the model's own.
    played: Round
    published: sources.Published
    reference: Path  # Where the authors' video of the round would be.


def open_round(
    model: str,
    data: str | None,
    round: str | None,
    clients: int | None,
    autoencoder: str | None,
    state_model: str | None,
) -> Opened:
    """A model from the Hub brings its own rounds, and is only fetched if that many `clients` fit."""
    data = data or (model if sources.on_hub(model) else bundle.ROUNDS)
    round = round or (sources.DEFAULT_ROUND if sources.on_hub(data) else None)
    if sources.on_hub(data):
        sources.require_round(data, round)
    published = sources.PUBLISHED_ROUNDS.get(round or "", sources.Published(1, _DEFAULT_SECONDS))
    folder = sources.model(model, clients=clients or published.clients)
    found, recordings = open_inputs(folder, sources.recordings(data, round), autoencoder)
    reference = recordings.root / "examples" / "expected" / f"{round}.mp4"
    return Opened(
        folder, found, state_model or state_bundle.beside(folder), recordings.find(round), published, reference
    )


def open_program(
    model: Bundle,
    state_model: str | None,
    states: str,
    scene: str,
    field: FieldMode = "on",
    players: int = 0,
    fp8: bool = False,
) -> tuple[Program, Weights]:
    """With `players`, a round has that many slots instead of the game's number."""
    predicted, shares_scene = states == "predicted", scene != "off" and model.spec.sampling.bank > 0
    game = dataclasses.replace(model.spec.game, players=players or model.spec.game.players)
    if predicted and game.movement is None:
        raise InputError(f"--states: {game.name} has no movement rule to predict by; pass --states recorded")
    rule: Any = scene if shares_scene else "on"
    program = Program(dataclasses.replace(model.spec, game=game), None, predicted, shares_scene, field, rule)
    weights = Weights(in_fp8(as_bits(model.params)) if fp8 else as_bits(model.params), without_padding(model.prompt))
    if not (predicted or shares_scene):
        return program, weights
    heads = state_bundle.load(state_model or state_bundle.DEFAULT, model)
    program = dataclasses.replace(program, heads=dataclasses.replace(heads.spec, game=game))
    return program, weights._replace(heads=heads.params)


def control_source(
    played: Round, model: Bundle, clients: int | None, seconds: float | None, usual: float, states: str
) -> tuple[Replay, int]:
    """What feeds the clients, and how many blocks they play."""
    game, slots = played.game, list(played.views)[:clients]
    available = min(map(played.latent_frames, slots), default=0) // BLOCK
    blocks = game.blocks(seconds) if seconds else min(game.blocks(usual), available)
    if not available:
        raise InputError(f"--round: {played.id} has no view as long as a block; name another")
    if states == "recorded" and len(slots) < (clients or 0):
        raise InputError(f"--clients: round {played.id} has {len(slots)} players; ask for fewer, or predict the states")
    if states == "recorded" and blocks > available:
        limit = int(10 * available * game.block_seconds) / 10
        raise InputError(f"--seconds: round {played.id} lasts {limit} s; ask for less, or predict the states")
    crowd = len(slots) < (clients or 0)
    stretch = played.stretch(0, 1 + BLOCK * (available if crowd else min(blocks, available)))
    replay = played.replay(slots, stretch, played.first_latents(slots, model.autoencoder))
    return replay.crowded(clients) if clients and crowd else replay, blocks
