"""An evaluation's tables, as text and as a self-contained HTML page."""

import base64
import html
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from wc_jax.evaluation.intervals import MIN_MATCHES, Interval
from wc_jax.evaluation.paint import MIXED, PAINTS
from wc_jax.system.files import Record


class Measure(NamedTuple):
    """A measure's title, and what a reader needs to know of it."""

    title: str
    better: str
    meaning: str


MEASURES = {
    "f1": Measure("F1", "higher", "How well the players are drawn. Both missing and false players lower it."),
    "f1_by_chance": Measure("F1 by chance", "", "F1 when frames are scored against the players of another time."),
    "rendered": Measure(
        "Rendered", "higher", "The share of players that are drawn where they are. Noise can raise it."
    ),
    "unmatched": Measure("Unmatched", "lower", "The share of drawn players that are not there."),
    "both_draw": Measure("Both draw", "higher", "How often two clients both draw a player whom both should see."),
    "psnr": Measure("PSNR (dB)", "higher", "Likeness to the recording, pixel by pixel. It favours blur."),
    "ssim": Measure("SSIM", "higher", "Likeness to the recording in local structure. The most is 1."),
    "perceptual": Measure(
        "Perceptual distance", "lower", "Distance from the recording in an image network's features."
    ),
    "fvd": Measure("FVD", "lower", "Distance from the recordings as a distribution, in a video network's features."),
    "depth_agreement": Measure("Depth agreement", "higher", "The share of depth on which two clients' views agree."),
    "depth_agreement_by_chance": Measure("Agreement by chance", "", "The same with the depth of another time."),
    "matched_pixels": Measure("Matched pixels", "higher", "The share of a view whose features another view has too."),
    "inliers": Measure("Inliers", "higher", "The matches between two views that fit one pair of cameras."),
    "rotation_error": Measure("Rotation error (°)", "lower", "How far those cameras' rotation is from the true one."),
    "position_error": Measure(
        "Position error (u)", "lower", "The median distance from the recorded position. A body is about 32 u wide."
    ),
    "right_paint": Measure("Right paint", "higher", "How often a wall that only a peer had seen has its true colour."),
    "right_colour": Measure("Right colour", "higher", "The same without white walls, which are right by default."),
    **{
        f"agree_on_{name}": Measure(f"Agree on {name}", "higher", f"If one of two views has a wall {name}, both have.")
        for name in PAINTS
    },
    "paint_disagreement": Measure("Paint disagreement", "lower", "How often two views give one wall different paints."),
    "paint_changes": Measure("Paint changes", "lower", "How often a wall has another paint than all had agreed on."),
    **{
        f"unseen_{name}": Measure(f"Unseen, {name}", "", f"How often a wall that nobody had seen is drawn {name}.")
        for name in PAINTS
    },
    f"unseen_{MIXED}": Measure("Unseen, mixed", "lower", "How often such a wall gets a colour that is no real paint."),
    "own_flashes": Measure("Own flashes", "higher", "F1 of the flashes of a view's weapon, against the recording's."),
    "flashes": Measure("Flashes", "higher", "The same for the other players' weapons."),
    "falls": Measure("Falls", "higher", "The share of the recording's deaths that show within four frames."),
    "corpses": Measure("Corpses", "higher", "The share of the recording's corpses that are drawn lying there."),
    "hit_precision": Measure("Hit precision", "higher", "The share of the combat rule's hits that the engine had too."),
    "hit_recall": Measure("Hit recall", "higher", "The share of the engine's hits that the combat rule has too."),
    "right_deaths": Measure("Right deaths", "higher", "The share of deaths that the rule has within four frames."),
}
_VIDEOS = {
    "model": "What the model generated from each view's first frame and its controls.",
    "recording": "The recording itself. The measures are not perfect, so it does not score 1, and a model may pass it.",
    "autoencoded": "The recording, encoded and decoded. It shows what the autoencoder alone loses.",
    "first_frame": "The first frame, held still. A model must beat this.",
}
_LEVELS = (0.6, "well"), (0.3, "in part"), (0.1, "poorly")  # By the share of the way from the worst score to the best.
_SETTINGS = {
    "model": "Model",
    "data": "Recordings",
    "seconds": "Seconds in a segment",
    "states": "The players' positions are",
    "scene": "Retrieval of shared blocks",
    "field": "The player state field",
    "steps": "Denoising steps for a block",
    "seed": "Seed of the noise",
    "against": "Differences are from",
    "detector": "Players are found by",
    "matcher": "Features are matched by",
    "perceptual_network": "Network of the perceptual distance",
    "fvd_network": "Network of the FVD",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1220px; margin: 24px auto; padding: 0 16px; color: #1c1e22 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } div { overflow-x: auto }
th, td { padding: 4px 6px; border-bottom: 1px solid #d8dbe0; text-align: left; vertical-align: top }
small { display: block; color: #667; white-space: nowrap }
video { max-width: 100% } img { width: 100%; min-width: 760px }
"""

Table = list[list[str]]


def cell(interval: Interval) -> str:
    """Formats an interval as "value [low, high]", or as a dash if nothing was measured."""
    if not interval:
        return "-"
    digits = 3 if abs(interval["value"]) < 2 else 1
    value, low, high = (f"{interval[key]:.{digits}f}" if key in interval else "" for key in ("value", "low", "high"))
    return f"{value} [{low}, {high}]" if low else value


def table(rows: Mapping[str, dict | None], measures: Iterable[str] = MEASURES) -> Table:
    """Returns a table of the named `rows`, with a header and a column for each of `measures` that any row has."""
    filled = {name: row for name, row in rows.items() if row}
    keys = [key for key in measures if any(row.get(key) for row in filled.values())]
    return [["", *(MEASURES[key].title for key in keys)]] + [
        [name, *(cell(row.get(key)) for key in keys)] for name, row in filled.items()
    ]


def transposed(rows: Table) -> Table:
    """Returns a table with its rows as columns. There are more measures than videos, so that is narrower."""
    return list(map(list, zip(*rows, strict=True)))


def as_text(rows: Sequence[Sequence[str]]) -> str:
    """Formats a table as aligned columns of text."""
    widths = np.char.str_len(rows).max(0)
    return "\n".join(
        "  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )


def _as_html(title: str, rows: Table) -> str:
    def line(tag: str, row: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(x).replace(' [', '<small>[', 1)}</{tag}>" for x in row) + "</tr>"

    return (
        f"<h2>{title}</h2><div><table>{line('th', rows[0])}{''.join(line('td', row) for row in rows[1:])}</table></div>"
    )


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _over_time(videos: dict[str, dict]) -> str:
    """Returns an HTML section that plots each score by second, with a line for the model and each baseline."""
    keys = [key for key in ("f1", "unmatched", "psnr", "ssim", "perceptual", "depth_agreement") if videos["model"][key]]
    figure = Figure((11.5, 3 * -(-len(keys) // 3)), layout="constrained")
    file = io.BytesIO()
    for index, key in enumerate(keys):
        axes = figure.add_subplot(-(-len(keys) // 3), 3, index + 1, title=MEASURES[key].title, xlabel="Second")
        for colour, (name, scores) in enumerate(videos.items()):
            points = [
                (n + 1, *(row[key].get(end, row[key]["value"]) for end in ("value", "low", "high")))
                for n, row in enumerate(scores["by_second"])
                if row[key] and scores[key]
            ]
            if points:
                second, value, low, high = np.array(points).T
                axes.plot(second, value, f"C{colour}.-", label=name)
                axes.fill_between(second, low, high, color=f"C{colour}", alpha=0.15, linewidth=0)
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(file, format="svg")
    image = _data_url("image/svg+xml", file.getvalue())
    return f'<h2>Over time</h2><div><img alt="The scores in each second" src="{image}"></div>'


def videos_of(metrics: Record) -> dict[str, dict]:
    """Returns the scores of the model and of each baseline, by name."""
    return {"model": metrics, **metrics["baselines"]}


def details(metrics: Record) -> Table:
    """Returns a table of the model's scores that are not among `MEASURES`."""
    names = [
        key for key, value in metrics.items() if isinstance(value, dict) and "value" in value and key not in MEASURES
    ]
    return [["Measure", "Model"]] + [[name.replace("_", " "), cell(metrics[name])] for name in names]


def verdict(metrics: Record) -> str:
    """Returns a sentence that says what the model has learnt, by where its scores lie between their baselines."""
    videos = videos_of(metrics)

    def level(value: Interval, worst: Interval, best: Interval) -> str:
        if not (value and worst and best) or best["value"] <= worst["value"]:
            return ""
        share = (value["value"] - worst["value"]) / (best["value"] - worst["value"])
        return next((word for least, word in _LEVELS if share >= least), "not at all")

    skills = {
        "follows its controls": level(metrics["psnr"], videos["first_frame"]["psnr"], videos["autoencoded"]["psnr"]),
        "draws the other players": level(metrics["f1"], metrics["f1_by_chance"], videos["recording"]["f1"]),
    }
    found = [f"{skill} {how}" for skill, how in skills.items() if how]
    return f"The model {', and '.join(found)}." if found else "These segments cannot tell what the model has learnt."


def summary(metrics: Record) -> list[str]:
    """Returns the main results as sentences."""

    def value(key: str, video: str = "model") -> str:
        interval = videos_of(metrics)[video][key]
        return cell(interval and {"value": interval["value"]})

    matches = len(set(metrics["matches"]))
    lines = [
        verdict(metrics),
        f"{len(metrics['stretches'])} segment(s) of {metrics['seconds']:g} s from {matches} match(es) are scored.",
    ]
    if metrics["f1"]:
        lines.append(
            f"The model draws players with an F1 of {value('f1')}, where chance gives {value('f1_by_chance')} and the "
            f"recording {value('f1', 'recording')}."
        )
    lines.append(
        f"Its PSNR is {value('psnr')} dB, where a still first frame has {value('psnr', 'first_frame')} and the "
        f"autoencoder alone {value('psnr', 'autoencoded')}."
    )
    if matches < MIN_MATCHES:
        return [*lines, f"There are no intervals, because those need at least {MIN_MATCHES} matches."]
    return [*lines, "Brackets are 95% bootstrap intervals over the matches."]


def write(path: Path, metrics: Record, video: Path) -> None:
    """Writes the HTML report of `metrics`, with the comparison `video` embedded."""
    videos = videos_of(metrics)
    parts = [
        '<!doctype html><meta charset=utf-8><meta name=viewport content="width=device-width">',
        f"<title>Evaluation</title><style>{_STYLE}</style><h1>Evaluation of {html.escape(metrics['model'])}</h1>",
        f"<p>{html.escape(' '.join(summary(metrics)))}</p>",
        _as_html("Scores", transposed(table(videos))),
        "<h2>The first segment</h2><p>Each column is one player's view.</p>",
        f'<video controls loop muted src="{_data_url("video/mp4", video.read_bytes())}"></video>',
        _over_time(videos) if metrics["by_second"] else "",
    ]
    for key, title in (("before_30_s", "Before 30 s"), ("after_30_s", "After 30 s")) if metrics["after_30_s"] else ():
        parts.append(_as_html(title, transposed(table({name: scores[key] for name, scores in videos.items()}))))
    measures = [list(measure) for key, measure in MEASURES.items() if metrics.get(key)]
    settings = [[text, str(metrics[key])] for key, text in _SETTINGS.items() if metrics.get(key) is not None]
    parts += [
        _as_html("The columns", [["Column", "Video"], *map(list, _VIDEOS.items())]),
        _as_html("The measures", [["Measure", "Better", "Meaning"], *measures]),
        _as_html("More", details(metrics)),
        _as_html("Settings", [["Setting", "Value"], *settings]),
    ]
    path.write_text("\n".join(parts), "utf-8")
