"""The options of both of the benchmark's command lines. They use argparse, so that they need no other package."""

import argparse

from wc_jax.game import MAX_CLIENTS

PARTS = ("block", "generator", "retrieval", "diffusers", "training")


def _minutes(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def parser(kind: type[argparse.ArgumentParser], name: str, *, bundles: bool) -> argparse.ArgumentParser:
    """Returns a parser of that `kind`. With `bundles`, it has the options that read weights from files."""
    text = "Time a block part by part, and training steps, beside the device's ceiling and baselines."
    made = kind(name, description=text, argument_default=argparse.SUPPRESS)
    add = made.add_argument
    add("--preset", choices=["doom", "mid", "paper"], help="the model's size (default: doom)")
    add(
        "--parts",
        choices=[*PARTS, "crowd", *(["api"] if bundles else [])],
        nargs="+",
        help="what to time (default: the first five)",
    )
    add(
        "--clients",
        type=int,
        choices=range(1, MAX_CLIENTS + 1),
        metavar="N",
        help="on the one device (default: 1; doom: 2)",
    )
    add("--precision", choices=["float32", "bfloat16"], help="default: the model's; mid on a CPU: float32")
    add("--fp8", action="store_true", help="multiply by the large matrices in FP8, and report the error")
    add(
        "--compile_for", metavar="GPU[:COUNT]", help="instead, print the roofline of a block of paper for an absent GPU"
    )
    add("--json", action="store_true", dest="as_json", help="print one JSON object instead of a table")
    if bundles:
        add("--model", help="a bundle to time instead of a preset; doom is the shipped one, and the others are random")
        add("--minutes", type=_minutes, help="instead, play the shipped model for this long, and report on each minute")
    return made
