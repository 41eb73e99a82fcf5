"""The options of both of the benchmark's command lines. Importing this is instant."""

from collections.abc import Callable

PARTS = ("block", "generator", "retrieval", "diffusers", "training")


def declare(add: Callable) -> None:
    add("--preset", choices=["doom", "mid", "paper"], help="the model's size (default: doom)")
    add("--parts", choices=[*PARTS, "crowd"], nargs="+", help="what to time (default: all but crowd)")
    add("--clients", type=int, choices=range(1, 17), metavar="N", help="on the one device (default: 1; doom: 2)")
    add("--precision", choices=["float32", "bfloat16"], help="default: the model's; mid on a CPU: float32")
    add("--fp8", action="store_true", help="multiply by the large matrices in FP8, and report the error")
    add("--json", action="store_true", dest="as_json", help="print one JSON object instead of a table")
