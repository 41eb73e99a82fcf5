"""The commands that make data and weights, and plan or compare runs."""

from typing import Annotated, Literal

from cyclopts import Parameter
from cyclopts.validators import Number

from wc_jax.cli.options import (
    USUAL_SCORING,
    Count,
    Index,
    Local,
    OptionalValue,
    Quantization,
    ScoringOptions,
    Seed,
    Size,
    Unparsed,
    between,
)
from wc_jax.errors import InputError
from wc_jax.system.files import numbered_folder, require_new
from wc_jax.system.paths import EXPERIMENTS


def record(
    *,
    out: Local,
    matches: Count,
    seconds: Annotated[float, Parameter(validator=Number(gte=0.1, lte=3600))] = 60.0,
    deathmatch: bool = False,
    players: Count = 4,
    size: Size = (120, 160),
    layouts: Annotated[int, Parameter(validator=Number(gte=1, lte=256))] = 1,
    seed: Seed = 0,
    allow_open_port: bool = False,
) -> None:
    """Record ViZDoom matches. Running it again goes on where it stopped.

    Args:
        out: The folder of recordings.
        matches: How many it should hold. Matches 1, 9, 17 and so on are held out.
        seconds: The length of a match.
        deathmatch: The players shoot, die and respawn.
        players: From 2 to 8, in two teams.
        size: The height and width of frames, such as 240 320.
        layouts: How many maps the matches take in turn. The first is the usual arena, and the others are generated.
        seed: The seed of the starts, the paints and the bots.
        allow_open_port: Run even if the engine's UDP port cannot be kept private.
    """
    from data_pipeline.doom.record import record_matches

    record_matches(
        out,
        matches=matches,
        seconds=seconds,
        deathmatch=deathmatch,
        players=players,
        size=size,
        layouts=layouts,
        seed=seed,
        allow_open_port=allow_open_port,
    )


def fetch(
    *,
    out: Local,
    matches: Count,
    held_out: Index = 1,
    maps: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    yes: bool = False,
) -> None:
    """Download part of OpenCS2, after stating its size. Running it again goes on.

    Args:
        out: The folder of recordings.
        matches: Training matches for each map.
        held_out: Held-out matches for each map.
        maps: Such as de_mirage. By default they are the paper's four.
        yes: Do not ask before downloading.
    """
    from data_pipeline import opencs2

    opencs2.fetch(out, matches=matches, held_out=held_out, maps=maps, ask=not yes)


def check(data: str, /, *, out: Local | None = None) -> None:
    """Report every problem in a folder of recordings, and draw the players.

    Args:
        out: The folder for the pictures. By default it is runs/check, then runs/check-2, and so on.
    """
    from data_pipeline.check import check_recordings

    check_recordings(data, out or numbered_folder("check"))


def prepare(
    data: str,
    /,
    *,
    out: Local,
    autoencoder: str | None = None,
    fit_autoencoder: Annotated[list[Count] | None, OptionalValue] = None,
    channels: Annotated[int, between(1, 192)] | None = None,
    latent_std: Annotated[float, Parameter(validator=Number(gte=0.1, lte=10))] = 1.0,
    size: Size | None = None,
    video_per_latent: Count | None = None,
    block: Count | None = None,
    recent: Count | None = None,
    patch: Count | None = None,
    hosts: Count = 1,
    host: Index = 0,
) -> None:
    """Make a training set from a folder of recordings. Running it again goes on where it stopped.

    Args:
        out: The folder of the training set.
        autoencoder: A bundle, or a Wan2.2 VAE file. By default it is the game's usual one.
        fit_autoencoder: Fit a new one instead, in 2000 steps or as many as are given.
        channels: The values by which it codes a patch. By default there are 96.
        latent_std: Their standard deviation. With more, training spends longer on fine detail.
        size: The height and width of frames. By default a fitted one has the videos' shape, and Wan2.2 384 672.
        video_per_latent: Video frames in a latent frame, for a fitted autoencoder. By default it is 1.
        block: Latent frames in a block, for which memory blocks are chosen. By default it is 4.
        recent: Context frames for which memory blocks are chosen. By default it is 4, and for Wan2.2 12.
        patch: Latent cells along a token's side, for their masks. By default it is 1, and for Wan2.2 2.
        hosts: How many hosts share the work, in one folder.
        host: Which of them this is, from 0.
    """
    from data_pipeline.prepare import prepare_named

    steps = 0 if fit_autoencoder is None else [*fit_autoencoder, 2000][0]
    prepare_named(
        data,
        out,
        autoencoder=autoencoder,
        fit_steps=steps,
        channels=channels,
        latent_std=latent_std,
        video_per_latent=video_per_latent,
        block=block,
        size=size,
        recent=recent,
        patch=patch,
        hosts=hosts,
        host=host,
    )


def convert(
    source: str,
    /,
    *,
    out: Local,
    step: Count | None = None,
    live: bool = False,
    stage: Literal["1", "2", "2s", "3", "4"] | None = None,
    autoencoder: str | None = None,
    prompt: str | None = None,
    size: Size = (384, 672),
    state_model: str | None = None,
) -> None:
    """Make a bundle from published weights or from a run, or the authors' files from a bundle.

    Args:
        source: A file, a folder or hf://OWNER/NAME[@REVISION][/FILE]; a run's folder; or a bundle.
        out: The output folder.
        step: Which of a run's checkpoints to take. By default it is the last.
        live: Take a run's live weights, and not their EMA.
        stage: Which published weights to take, where 1 is a backbone. By default they are the latest.
        autoencoder: A Wan2.2 VAE or taew2_2 file. By default it is the VAE, from the Hub.
        prompt: The prompt's embedding. By default it is the authors'.
        size: The height and width of frames.
        state_model: A state bundle to export with a bundle. By default it is the bundle's own.
    """
    from wc_jax.weights import bundle
    from wc_jax.weights import convert as conversion

    require_new(out)
    if (bundle.locate(source) / "checkpoints").is_dir():
        from wc_jax.training.runs import checkpoints  # Orbax is slow to import.

        checkpoints.to_bundle(source, out, step=step, live=live)
    elif step or live:
        raise InputError(f"{source}: is not a run's folder; name one, or leave out --step and --live")
    elif bundle.is_bundle(source):
        conversion.to_authors(out, source, state_model=state_model)
    else:
        files = conversion.plan(source, stage=stage, autoencoder=autoencoder, prompt=prompt)
        conversion.to_bundle(out, files, size=size)
    print(f"Wrote {out}")


def plan(
    *config: Unparsed,
    devices: Count = 1,
    device: str = "h100",
    utilisation: Annotated[float, Parameter(validator=Number(gte=0.01, lte=1))] = 0.4,
    serve: Count | None = None,
    preset: Literal["paper", "paper_fast"] = "paper",
    quantize: Quantization = "off",
    prefill_every: Count | None = None,
    decoder: Literal["wan", "taew2_2"] = "wan",
) -> None:
    """Say whether a stage fits, by part. It takes a training script's --config=FILE[:PRESET] and --config.KEY=VALUE.

    Args:
        devices: How many there are, over all hosts.
        device: Their kind: h100, a100, 4090, v4, v5e, v5p or v6e. For clients, also other cards such as 3090 or l4.
        utilisation: The fraction of their peak rate to assume.
        serve: Instead, say whether this many clients fit and can run in real time. The options below are for them.
        preset: Their model.
        quantize: Whether they multiply in eight bits.
        prefill_every: For how many blocks they carry their KV cache.
        decoder: What decodes their video.
    """
    from wc_jax.bench import serving_plan
    from wc_jax.parallel.devices import CARDS, DEVICES
    from wc_jax.training import config_files
    from wc_jax.training.planning import report

    if device not in (known := CARDS if serve else DEVICES):
        raise InputError(f"--device: is {device!r}; choose from {', '.join(known)}")
    choice = serving_plan.Choice(preset, quantize, prefill_every, decoder)
    if serve and not config:
        return serving_plan.print_plan(serve, choice, devices=devices, kind=device, utilisation=utilisation)
    if serve or choice != serving_plan.Choice():
        raise InputError("--serve and its options are for clients, and --config for training; leave one out")
    report.print_plan(config_files.read_config(config), devices=devices, kind=device, utilisation=utilisation)


def ablate(
    *names: str,
    out: Local,
    preset: Literal["paper", "mini", "doom", "tiny"] = "mini",
    data: str | None = None,
    training_set: str | None = None,
    seeds: Count = 1,
    given: list[str] | None = None,
    set: list[str] | None = None,
    state_model: str | None = None,
    scoring: ScoringOptions = USUAL_SCORING,
) -> None:
    """Train ablations and their control, and compare them. Running it again goes on.

    Args:
        names: Files of experiments/configs/ablations, without .py.
        out: The folder for all runs and scores.
        data: A folder of recordings, to train on and to score. By default it is the preset's shipped ones.
        training_set: The same recordings, if they are prepared already.
        seeds: Runs of each, which are pooled.
        given: NAME=BUNDLE, a trained model to use for a parent or a row.
        set: KEY=VALUE, which overrides a key in every run.
        state_model: A state bundle. By default it is the shipped one.
    """
    from data_pipeline.prepare import prepare_named
    from wc_jax.cli.experiment import script
    from wc_jax.training import ablation
    from wc_jax.training.jobs import start
    from wc_jax.weights import shipped

    start.prepare_process()
    models = dict(text.partition("=")[::2] for text in given or [])
    study = ablation.Study(
        out,
        preset=preset,
        data=data or shipped.MODELS.get(preset, shipped.MODELS["doom"]).rounds,
        training_set=training_set,
        given=models,
        settings=set or [],
        configs=EXPERIMENTS / "configs" / "ablations",
        train=lambda stage: script(stage)["train"],
        prepare=prepare_named,
    )
    study.run(names, seeds=seeds, state_model=state_model, scoring=scoring.arguments)
