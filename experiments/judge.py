"""Compares a model's samplers in the features of a pretrained ResNet-18, and shows their frames beside the recording.

    python experiments/judge.py shipped:stage3 --out runs/judge

Clients generate held-out segments of 2 s, with recorded states and no scene state. The Fréchet distances compare the
features at every place of every fourth frame, as distributions. The paired distance compares them place by place.
"""

from collections.abc import Iterable
from typing import Annotated, Literal

import numpy as np
from cyclopts import Parameter
from PIL import Image
from tqdm import tqdm

import wc_jax
from wc_jax.cli import process
from wc_jax.cli.options import Count, Local
from wc_jax.errors import InputError
from wc_jax.evaluation import held_out, pictures, report, resnet
from wc_jax.evaluation.evaluate import segments_of
from wc_jax.system.files import atomic_folder, require_new, write_json

SAMPLERS: dict[str, dict] = {"one": {"steps": 1}, "few": {"few_steps": True}, "many": {}}
"""The arguments of `wc_jax.load` for one step, the distilled sampler's steps, and the model's own sampler."""

JUDGED = slice(8, None, 4)  # The first frames are still close to the given one.
SHOWN = 8


def generate(model: wc_jax.WorldModel, examples: Iterable[held_out.EvalExample]) -> np.ndarray:
    """Returns the frames [views, T, height, width, 3] that clients generate for all views of `examples`."""
    videos = []
    for seed, (game_round, slots, segment, _, latents) in enumerate(examples):
        replay = game_round.replay(slots, segment, latents[:, :1])
        steps = model.replay(replay, seed=seed, states="recorded", scene="off").play_back()
        videos.append(np.concatenate([step.frames for step in steps], 1))
    return np.concatenate(videos)


def main(
    name: str,
    /,
    *,
    out: Local,
    data: str | None = None,
    stretches: Count = 16,
    samplers: Annotated[list[Literal["one", "few", "many"]] | None, Parameter(consume_multiple=True)] = None,
    network: str = resnet.WEIGHTS,
) -> None:
    """Writes `scores.json` and `frames.png`. The picture has a row for each video, in the scores' order.

    Args:
        name: A bundle from stage 3 or 4.
        out: The output folder.
        data: A folder of recordings. By default it is those that come with the model.
        stretches: The most segments to generate.
        samplers: By default all three are compared.
        network: The ResNet-18's weights.
    """
    require_new(out)
    weights = resnet.load(network)
    model = wc_jax.load(name, autoencoder=None)
    model.require_causal()
    recordings = model.open_recordings(data)
    segments = list(segments_of(model, recordings, seconds=2, stretches=stretches).values())
    if not segments:
        raise InputError("--data: gives no held-out segment of 2 s; name other recordings")
    examples = list(held_out.examples(recordings, segments, model.clock, model.autoencoder))
    videos = {
        "recording": np.concatenate([example.recorded for example in examples]),
        "autoencoded": np.concatenate([model.autoencoder.decode(x[None])[0] for e in examples for x in e.latents]),
    }
    for sampler in samplers or SAMPLERS:
        videos[sampler] = generate(
            wc_jax.load(name, autoencoder=None, **SAMPLERS[sampler]), tqdm(examples, sampler, unit="segment")
        )

    features = {
        row: np.concatenate([resnet.features(weights, view[JUDGED]) for view in views]).reshape(-1, 256)
        for row, views in videos.items()
    }
    scores = {
        row: {
            "psnr": float(pictures.psnr(pictures.frame_error(views[:, 1:], videos["recording"][:, 1:])).mean()),
            "frechet_autoencoded": pictures.frechet(features["autoencoded"], features[row]),
            "frechet_recording": pictures.frechet(features["recording"], features[row]),
            "paired": pictures.paired_distance(features["recording"], features[row]),
        }
        for row, views in videos.items()
        if row != "recording"
    }
    shown = np.linspace(0, len(videos["recording"]) - 1, SHOWN).astype(int)
    with atomic_folder(out) as draft:
        write_json(draft / "scores.json", scores)
        Image.fromarray(np.vstack([np.hstack(views[shown, -1]) for views in videos.values()])).save(
            draft / "frames.png"
        )
    rows = [[row, *(f"{value:.3f}" for value in values.values())] for row, values in scores.items()]
    print(report.as_text([["", *scores["autoencoded"]], *rows]), f"Wrote {out / 'frames.png'}", sep="\n")


if __name__ == "__main__":
    process.run_script(main, __doc__)
