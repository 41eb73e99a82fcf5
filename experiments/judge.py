"""Compares models in the features of a pretrained ResNet-18, and shows their frames beside the recording.

    python experiments/judge.py shipped:mini/teacher shipped:mini/stage3=4 mini --out runs/judge

Each model generates held-out segments, with recorded states and no scene state. The Fréchet distances compare the
features at every place of every fourth frame, as distributions. The paired distance compares them place by place.
"""

from collections.abc import Iterable

import numpy as np
from PIL import Image
from tqdm import tqdm

import wc_jax
from wc_jax.cli import process
from wc_jax.cli.options import Count, Local, Seconds
from wc_jax.errors import InputError
from wc_jax.evaluation import held_out, pictures, report, resnet
from wc_jax.evaluation.evaluate import segments_of, video_maker
from wc_jax.system.files import atomic_folder, require_new, write_json
from wc_jax.system.video import captioned

JUDGED = slice(8, None, 4)  # The first frames are still close to the given one.
SHOWN = 6


def load(name: str) -> wc_jax.WorldModel:
    """Loads MODEL with its own sampler, or MODEL=N with N steps of the distilled one."""
    bundle, _, steps = name.rpartition("=")
    if bundle and steps.isdecimal():
        return wc_jax.load(bundle, autoencoder=None, few_steps=True, steps=int(steps))
    return wc_jax.load(name, autoencoder=None)


def generate(model: wc_jax.WorldModel, examples: Iterable[held_out.EvalExample]) -> np.ndarray:
    """Returns the frames [views, T, height, width, 3] that `model` generates for all views of `examples`."""
    make = video_maker(model, scene="off")
    videos = []
    for seed, example in enumerate(examples):
        replay = example.game_round.replay(example.slots, example.segment, example.latents[:, :1])
        videos.append(make(example, replay, seed).pictures)
    return np.concatenate(videos)


def distances(weights: resnet.Weights, videos: dict[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """Returns how far each of the `videos` is from those that are named "Recorded" and "Autoencoded"."""
    features = {
        row: np.concatenate([resnet.features(weights, view[JUDGED]) for view in views]).reshape(-1, 256)
        for row, views in videos.items()
    }
    return {
        row: {
            "psnr": float(pictures.psnr(pictures.frame_error(views[:, 1:], videos["Recorded"][:, 1:])).mean()),
            "frechet_autoencoded": pictures.frechet(features["Autoencoded"], features[row]),
            "frechet_recording": pictures.frechet(features["Recorded"], features[row]),
            "paired": pictures.paired_distance(features["Recorded"], features[row]),
        }
        for row, views in videos.items()
        if row != "Recorded"
    }


def main(
    *names: str,
    out: Local,
    data: str | None = None,
    seconds: Seconds = 2,
    stretches: Count = 16,
    network: str = resnet.WEIGHTS,
) -> None:
    """Writes `scores.json`, and the last frames of some segments as `frames.png`.

    Args:
        names: Models with the same latents. With =N after its name, one from stage 3 takes N steps as if distilled.
        out: The output folder.
        data: A folder of recordings. By default it is those that come with the first model.
        seconds: The length of a segment.
        stretches: The most segments to generate.
        network: The ResNet-18's weights.
    """
    require_new(out)
    if not names:
        raise InputError("NAMES: no model is named; name some, such as shipped:mini/stage3=4 mini")
    weights = resnet.load(network)
    models = {name: load(name) for name in names}
    first = models[names[0]]
    for name, model in models.items():
        if model.autoencoder.fingerprint != first.autoencoder.fingerprint:
            raise InputError(f"{name}: has other latents than {names[0]}; judge it in a run of its own")
    recordings = first.open_recordings(data)
    segments = list(segments_of(first, recordings, seconds=seconds, stretches=stretches).values())
    if not segments:
        raise InputError(f"--data: gives no held-out segment of {seconds} s; lower --seconds")
    examples = list(held_out.examples(recordings, segments, first.clock, first.autoencoder))
    videos = {
        "Recorded": np.concatenate([example.recorded for example in examples]),
        "Autoencoded": np.concatenate([first.autoencoder.decode(x[None])[0] for e in examples for x in e.latents]),
    }
    videos |= {name: generate(model, tqdm(examples, name, unit="segment")) for name, model in models.items()}

    scores = distances(weights, videos)
    shown = np.linspace(0, len(videos["Recorded"]) - 1, SHOWN).astype(int)
    with atomic_folder(out) as draft:
        write_json(draft / "scores.json", scores)
        frames = {row: list(views[shown, -1]) for row, views in videos.items()}
        Image.fromarray(captioned(frames)).save(draft / "frames.png")
    rows = [[row, *(f"{value:.3f}" for value in values.values())] for row, values in scores.items()]
    print(report.as_text([["", *scores["Autoencoded"]], *rows]), f"Wrote {out / 'frames.png'}", sep="\n")


if __name__ == "__main__":
    process.run_script(main, __doc__)
