"""The commands that run a model. Each imports the library only when it runs, so that help and mistakes are instant."""

import functools
from typing import Annotated, Literal, get_args

from cyclopts import Parameter

import wc_jax
from wc_jax.cli.options import (
    USUAL_MODEL,
    USUAL_SCORING,
    Clients,
    Count,
    Index,
    Local,
    ModelOptions,
    Quantization,
    ScoringOptions,
    Seconds,
    Seed,
    between,
)
from wc_jax.errors import InputError
from wc_jax.system.files import numbered_folder, require_new

BenchPart = Literal["block", "generator", "retrieval", "diffusers", "training", "crowd", "worlds", "api"]


def demo(*, out: Local | None = None) -> None:
    """Run the shipped model on a shipped held-out round.

    Args:
        out: The output folder. By default it is runs/demo, then runs/demo-2, and so on.
    """
    rollout(out=out or numbered_folder("demo"))


def rollout(
    *,
    out: Local,
    model: ModelOptions = USUAL_MODEL,
    data: str | None = None,
    round: str | None = None,
    clients: Clients | None = None,
    seconds: Seconds | None = None,
    states: Literal["predicted", "recorded"] | None = None,
    scene: Literal["on", "off"] | None = None,
    seed: Seed = 0,
    transport: Literal["mesh", "network"] = "mesh",
) -> None:
    """Generate each player's view of a recorded round.

    Args:
        out: The output folder.
        data: A folder of recordings. By default it is those that come with the model.
        round: Such as 1-arena-r01 or mirage_r16. By default it is the first that is held out.
        clients: How many players run a client. By default all do, as far as they fit. More can be added.
        seconds: It is rounded up to whole blocks. By default it is 20, or all of a shorter round.
        states: Whether clients find their own positions, as they do if they can, or are given the recorded ones.
        scene: Whether clients retrieve each other's blocks. By default they do if they can.
        seed: The seed of the noise.
        transport: With network, each client is a process of its own.
    """
    from wc_jax.api.loading import load_with_round
    from wc_jax.parallel import devices, hosts, launchers
    from wc_jax.rollout.run import write_rollout

    if transport == "network":
        devices.share_gpus()
    else:
        launchers.connect()
    hosts.on_first(lambda: require_new(out))
    loaded = load_with_round(**model.arguments, data=data, round=round, clients=clients)
    write_rollout(
        out, *loaded, clients=clients, seconds=seconds, states=states, scene=scene, seed=seed, transport=transport
    )


def play(
    *,
    model: ModelOptions = USUAL_MODEL,
    data: str | None = None,
    round: str | None = None,
    players: Clients | None = None,
    host: str = "127.0.0.1",
    port: Annotated[int, between(0, 65535)] | None = None,
    invite: list[str] | None = None,
    address: str | None = None,
    listen: str | None = None,
    join: Local | None = None,
    seed: Seed = 0,
) -> None:
    """Play in a browser, alone or with others. Bots play the free seats.

    Args:
        data: A folder of recordings. By default it is those that come with the model.
        round: Where the players start. By default it is the first round that is held out.
        players: The number of seats, with those of guests. By default it is as many as run in real time, up to 4.
        host: Where the page listens. Beyond loopback, its link has a token.
        port: The page's port. By default it is 8600, or any if that is taken.
        invite: FILE[=HOST:PORT]. Keep a seat for a guest, and write its key. Repeat it for more guests.
        address: HOST[:PORT], where guests reach this machine. By default it is loopback.
        listen: HOST[:PORT], where to listen for guests if that address is forwarded to this machine.
        join: Take the seat of this invitation.
        seed: The seed of the noise.
    """
    from wc_jax.api.loading import FASTEST, load_with_round
    from wc_jax.parallel import devices
    from wc_jax.play import game

    devices.share_gpus()
    arguments: dict = model.arguments | {"autoencoder": model.autoencoder or FASTEST}
    load = functools.partial(load_with_round, **arguments, data=data)
    hosting = game.Hosting(invite or [], address, listen)
    game.play(load, hosting, round=round, players=players, host=host, port=port, join=join, seed=seed)


def client(
    session: Local,
    /,
    *,
    slot: Index,
    out: Local,
    model: ModelOptions = USUAL_MODEL,
    data: str | None = None,
    key: Local | None = None,
    listen: str | None = None,
    device: Index = 0,
) -> None:
    """Run one peer of a networked session, on a recorded round's controls.

    Args:
        session: The session file, which is the same for all peers.
        slot: Which of its peers this is.
        out: The output folder.
        data: A folder of recordings. By default it is those that come with the model.
        key: This peer's file from `wc-jax keys`.
        listen: HOST:PORT, where to listen if the peer's address is forwarded.
        device: Which of this machine's devices to use.
    """
    from wc_jax.api.loading import load_with_round
    from wc_jax.net import session_config
    from wc_jax.parallel import devices
    from wc_jax.rollout.peer import write_peer_rollout

    devices.share_gpus()
    require_new(out)
    config, keys = session_config.read_for_peer(session, slot=slot, key=key, listen=listen)
    loaded = load_with_round(**model.arguments, data=data, round=config.round, clients=1)
    write_peer_rollout(out, *loaded, config, slot=slot, keys=keys, listen=listen, device=device)


def keys(*, out: Local) -> None:
    """Make a peer's CURVE keys, which any address but loopback needs.

    Args:
        out: The file for the secret key.
    """
    from wc_jax.net import session_config

    pair = session_config.Keys.new()
    session_config.write_secret(out, pair)
    print(f"Wrote {out}; keep it to yourself. This is its public key, for the session file:\n{pair.public}")


def evaluate(
    *,
    out: Local,
    model: ModelOptions = USUAL_MODEL,
    data: str | None = None,
    states: Literal["recorded", "predicted"] = "recorded",
    scene: Literal["on", "off", "first", "holes", "own", "least", "recorded"] | None = None,
    field: Literal["on", "off", "dropped", "ungated"] = "on",
    scoring: ScoringOptions = USUAL_SCORING,
    seed: Seed = 0,
    against: Local | None = None,
    matcher: str | None = None,
    few_steps: bool = False,
    clips: bool = False,
) -> None:
    """Score a model on held-out rounds.

    Args:
        out: The output folder.
        data: A folder of recordings. By default it is those that come with the model.
        states: Whether clients are given the recorded positions, or find their own.
        scene: Whether clients retrieve each other's blocks, as they do if they can, and by which rule.
        field: The field as usual, empty, without its injector, or showing players through walls.
        seed: The seed of the noise.
        against: An evaluation of the same segments, for paired differences.
        matcher: A file of LoFTR's weights, to match features with instead of SIFT.
        few_steps: Sample a stage-3 model as if it were distilled, and not with UniPC.
        clips: Also write the views as ten-second videos, as VBench reads them.
    """
    from wc_jax.evaluation import evaluate as evaluation
    from wc_jax.parallel import hosts, launchers

    launchers.connect()
    hosts.on_first(lambda: require_new(out))
    loaded = wc_jax.load(**model.arguments, few_steps=few_steps)
    evaluation.evaluate(
        out,
        loaded,
        data=data or loaded.usual_data,
        states=states,
        scene=loaded.modes(states, scene)[1],
        field=field,
        seed=seed,
        against=against,
        matcher=matcher,
        clips=clips,
        **scoring.arguments,
    )


def bench(
    *,
    preset: Literal["doom", "mini", "mid", "paper", "paper_fast"] | None = None,
    model: str | None = None,
    parts: Annotated[list[BenchPart] | None, Parameter(consume_multiple=True)] = None,
    clients: Clients | None = None,
    precision: Literal["float32", "bfloat16"] | None = None,
    quantize: Quantization = "off",
    prefill_every: Count | None = None,
    compile_for: Annotated[str | None, Parameter(name="--compile_for")] = None,
    minutes: Count | None = None,
    json: bool = False,
) -> None:
    """Time a block part by part, and training steps, beside the device's ceiling and baselines.

    Args:
        preset: The model's size. By default it is the shipped doom. The others have random weights.
        model: A bundle to time instead of a preset.
        parts: What to time. By default it is the first five.
        clients: How many share the one device. By default it is 1, and for doom 2.
        precision: By default it is the model's own.
        quantize: Multiply by the large matrices in eight bits, and report the error.
        prefill_every: Carry the KV cache for this many blocks.
        compile_for: GPU[:COUNT]. Instead, print the least time of a block of paper on an absent GPU.
        minutes: Instead, play the shipped model for this long, and report on each minute.
        json: Print one JSON object instead of a table.
    """
    from wc_jax.bench import report, sessions

    if model and (preset or compile_for):
        raise InputError("--model excludes --preset and --compile_for; leave one out")
    if minutes and (preset or model or parts or precision or quantize != "off" or prefill_every or compile_for):
        raise InputError("--minutes takes only --clients; leave the other options out")
    if minutes:
        return sessions.play_for(minutes, clients or 1)
    preset = preset or ("paper" if compile_for else "doom")
    clients = clients or (2 if preset == "doom" and not model else 1)
    choice = report.Choice(preset, model, clients, precision, quantize, prefill_every)
    chosen = parts or get_args(BenchPart)[:5]
    report.show(report.floors(choice, compile_for) if compile_for else report.timings(choice, chosen), as_json=json)
