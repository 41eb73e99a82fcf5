"""The `wc-jax` command. Each subcommand imports what it needs, so that help and usage errors are instant."""

import argparse
import importlib
import math
import re
from collections.abc import Callable
from pathlib import Path

from wc_jax.bench import options as bench_options
from wc_jax.cli import process
from wc_jax.errors import InputError
from wc_jax.paths import local_path

_ELSEWHERE = {"record": "data_pipeline.doom.record", "demo": "wc_jax.cli.rollout", "keys": "wc_jax.cli.client"}


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (low <= (value := kind(text)) <= high and value < math.inf):
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return value

    return number


def _path(text: str) -> Path:
    try:
        return local_path(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _address(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+:[1-9]\d{0,4}", text, re.ASCII) or int(text.split(":")[1]) >> 16:
        raise argparse.ArgumentTypeError(f"{text} is not HOST:PORT")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = process.Parser(prog="wc-jax", description="WorldCast, a multiplayer video world model, in JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    count, seed, seconds = _number(int, 1), _number(int, 0, 2**30), _number(float, 0.1, 86_400)

    def plain(name: str, text: str) -> Callable[..., argparse.Action]:
        # An option that is not given is not passed on, so each default is stated once: in the function that it sets.
        return commands.add_parser(name, help=text, description=text, argument_default=argparse.SUPPRESS).add_argument

    def command(name: str, text: str, out: str | None = None) -> Callable[..., argparse.Action]:
        add = plain(name, text)
        add("--out", type=_path, required=not out, default=None, metavar="DIR", help=out or "the output folder")
        return add

    command("demo", "Run the shipped model on a shipped held-out round.", "default: runs/demo, then runs/demo-2, ...")

    play = plain("play", "Play in a browser, alone or with others. Scripts play the free seats.")
    rollout = command("rollout", "Generate each player's view of a recorded round.")
    client = command("client", "Run one peer of a networked session, on a recorded round's controls.")
    evaluate = command("evaluate", "Score a model on held-out rounds.")
    for add in play, rollout, client, evaluate:
        add("--model", help="a bundle, or hf://OWNER/NAME (default: shipped:stage4)")
        add("--data", help="a folder of recordings (default: shipped:rounds)")
        add("--state-model", help="a state bundle (default: the model's own, or the shipped one)")
        add("--steps", type=_number(int, 1, 1000), help="denoising steps for each block (default: the model's own)")
    for add in play, rollout, client:
        add("--autoencoder", help="another decoder for the same latents, such as taew2_2's file")
        add("--fp8", action="store_true", help="multiply by the generator's large matrices in FP8, for an H100")
    for add in play, rollout, evaluate:
        add("--seed", type=seed, help="of the noise (default: 0)")
    for add, states in (rollout, "predicted"), (evaluate, "recorded"):
        add("--states", choices=["recorded", "predicted"], help=f"predicted closes the loop (default: {states})")
    for add in play, rollout:
        add("--round", help="such as 1-arena-r01 or mirage_r16 (default: the first that is held out)")

    play("--players", type=_number(int, 1, 16), help="seats, with those of guests (default: 4)")
    play("--host", help="where the page listens; beyond loopback its link has a token (default: 127.0.0.1)")
    play("--port", type=_number(int, 0, 65535), help="of the page (default: 8600, or any if that is taken)")
    play("--invite", action="append", metavar="FILE[=HOST:PORT]", help="keep a seat for a guest, and write its key")
    play("--address", metavar="HOST[:PORT]", help="where guests reach this machine (default: loopback)")
    play("--join", type=_path, metavar="FILE", help="take the seat of an invitation")

    rollout("--scene", choices=["on", "off"], help="whether clients retrieve each other's blocks (default: on)")
    rollout("--clients", type=_number(int, 1, 16), help="how many players run one; more are added (default: all)")
    rollout("--seconds", type=seconds, help="rounded up to whole blocks (default: 20, or all of a shorter round)")
    rollout("--transport", choices=["mesh", "network"], help="network has a process for each client (default: mesh)")

    client("session", type=_path, help="the session file, the same for all peers")
    client("--slot", type=_number(int, 0), required=True, help="which of its peers this is")
    client("--key", type=_path, metavar="FILE", help="this peer's file from `wc-jax keys`")
    client("--listen", type=_address, metavar="HOST:PORT", help="where to listen, if its address is forwarded")
    client("--device", type=_number(int, 0), help="which of this machine's devices to use (default: 0)")
    keys = plain("keys", "Make a peer's CURVE keys, which any address but loopback needs.")
    keys("--out", type=_path, required=True, metavar="FILE", help="for the secret key")

    evaluate(
        "--scene", choices=["on", "off", "own", "least", "recorded"], help="the last three are ablations of the memory"
    )
    evaluate("--field", choices=["on", "off", "dropped", "ungated"], help="empty; no injector; or shown through walls")
    evaluate("--against", type=_path, metavar="DIR", help="an evaluation of the same stretches, for paired differences")
    evaluate("--few-steps", action="store_true", help="sample a stage-3 model as if it were distilled, not with UniPC")
    evaluate("--clips", action="store_true", help="also write the views as ten-second videos, as VBench reads them")
    ablate = command("ablate", "Train ablations and their control, and compare them. Running it again goes on.")
    ablate("names", nargs="+", metavar="NAME", help="files of experiments/configs/ablations, without .py")
    ablate("--preset", choices=["paper", "doom", "tiny"], help="default: doom")
    ablate("--data", help="a folder of recordings, to train on and to score (default: shipped:rounds)")
    ablate("--training-set", help="the same recordings, if they are prepared already")
    ablate("--seeds", type=count, help="runs of each, which are pooled (default: 1)")
    ablate("--given", action="append", metavar="NAME=BUNDLE", help="a trained model to use for a parent or a row")
    ablate("--set", action="append", dest="settings", metavar="KEY=VALUE", help="overrides a key in every run")
    ablate("--state-model", help="a state bundle (default: the shipped one)")
    for add in evaluate, ablate:
        add("--seconds", type=seconds, help="the length of each rollout (default: 10)")
        add("--stretches", type=count, help="score only this many (default: all that are held out)")
        for name, usual in (
            ("lpips", "microsoft/resnet-18"),
            ("fvd", "MCG-NJU/videomae-base"),
            ("detector", "hustvl/yolos-small"),
        ):
            add(f"--{name}", nargs="?", const=usual, metavar="NETWORK", help=f"needs the torch extra (usually {usual})")

    bench = plain("bench", "Time a block part by part, and training steps, beside the device's ceiling and baselines.")
    bench_options.declare(bench)
    bench("--model", help="a bundle to time instead of a preset; doom is the shipped one, and the others are random")
    bench("--minutes", type=count, help="instead, play the shipped model for this long, and report on each minute")

    record = command("record", "Record four-player ViZDoom matches. Running it again goes on where it stopped.")
    record("--matches", type=count, required=True, help="how many the folder should hold; 1, 9, 17, ... are held out")
    record("--seconds", type=_number(float, 0.1, 3600), help="the length of a match (default: 60)")
    record("--seed", type=seed, help="of the starts, paints and scripted players (default: 0)")
    record("--allow-open-port", action="store_true", help="run even if the engine's UDP port cannot be kept private")

    check = command("check", "Report every problem in recordings, and draw the players.", "default: runs/check, ...")
    check("data", help="a folder of recordings")

    fetch = command("fetch", "Download part of OpenCS2, after stating its size. Running it again goes on.")
    fetch("--matches", type=count, required=True, help="training matches for each map")
    fetch("--held-out", type=_number(int, 0), help="held-out matches for each map (default: 1)")
    fetch("--maps", nargs="+", help="such as de_mirage (default: the paper's four)")
    fetch("--yes", action="store_true", help="do not ask before downloading")

    prepare = command("prepare", "Make a training set from recordings. Running it again goes on where it stopped.")
    prepare("data", help="a folder of recordings")
    prepare("--autoencoder", help="a bundle, or a Wan2.2 VAE file (default: the game's usual one)")
    prepare("--fit-autoencoder", type=count, nargs="?", const=2000, metavar="STEPS", help="fit a new one instead")
    prepare("--recent", type=count, help="context frames for which memory blocks are chosen (default: 4; Wan2.2: 12)")
    prepare("--patch", type=count, help="latent cells along a token's side, for their masks (default: 1; Wan2.2: 2)")
    prepare("--hosts", type=count, help="how many share the work, in one --out folder (default: 1)")
    prepare("--host", type=_number(int, 0), help="which of them this is, from 0")

    convert = command("convert", "Make a bundle from published weights or a run, or the authors' files from one.")
    convert("source", help="a file, a folder or hf://OWNER/NAME[@REVISION][/FILE]; a run's folder; or a bundle")
    convert("--step", type=count, help="which of a run's checkpoints (default: the last)")
    convert("--live", action="store_true", help="take a run's live weights, and not their EMA")
    convert("--stage", choices=["1", "2", "2s", "3", "4"], help="which weights; 1 is a backbone (default: the latest)")
    convert("--autoencoder", help="a Wan2.2 VAE or taew2_2 file (default: the VAE, from the Hub)")
    convert("--prompt", help="the prompt's embedding (default: the authors')")
    convert("--state-model", help="a state bundle to export with a bundle (default: the bundle's own)")
    for add, usual in (prepare, "48 64; Wan2.2: 384 672"), (convert, "384 672"):
        add("--size", type=_number(int, 8, 2048), nargs=2, metavar=("HEIGHT", "WIDTH"), help=f"of frames ({usual})")

    text = (
        "Say whether a stage fits, by part. It takes a training script's --config=FILE[:PRESET] and --config.KEY=VALUE."
    )
    plan = plain("plan", text)
    plan("--devices", type=count, required=True, help="how many, over all hosts")
    plan("--device", choices=["h100", "a100", "v4", "v5e", "v5p", "v6e"], help="their kind (default: h100)")
    plan("--utilisation", type=_number(float, 0.01, 1), help="the share of their peak rate to assume (default: 0.4)")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    known, rest = parser.parse_known_args(argv)
    options = vars(known) | {"arguments": rest} if known.command == "plan" else vars(parser.parse_args(argv))
    command = str(options.pop("command"))
    with process.one_line_errors():
        if command != "record":
            process.start_quickly()
        getattr(importlib.import_module(_ELSEWHERE.get(command, f"wc_jax.cli.{command}")), command)(**options)


if __name__ == "__main__":
    main()
