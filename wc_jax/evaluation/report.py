"""An evaluation's tables, as text and as a self-contained HTML page."""

import base64
import html
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from wc_jax.evaluation.intervals import Interval

MEASURES = {
    "rendered": "Rendered",
    "unmatched": "Unmatched",
    "both_draw": "Both draw",
    "psnr": "PSNR (dB)",
    "ssim": "SSIM",
    "lpips": "Perceptual distance",
    "fvd": "FVD",
    "depth_agreement": "Depth agreement",
    "depth_agreement_by_chance": "By chance",
    "position_error": "Position error (u)",
    "right_paint": "Right paint",
}
_SETTINGS = ("model", "data", "states", "scene", "field", "seconds", "seed", "few_steps", "steps", "against")
_NETWORKS = ("detector", "lpips_network", "fvd_network")
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1220px; margin: 24px auto; padding: 0 16px; color: #1c1e22 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } div { overflow-x: auto }
th, td { padding: 4px 6px; border-bottom: 1px solid #d8dbe0; text-align: left; vertical-align: top }
small { display: block; color: #667; white-space: nowrap } img, video { max-width: 100% }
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
    return [["", *map(MEASURES.__getitem__, keys)]] + [
        [name, *(cell(row.get(key)) for key in keys)] for name, row in filled.items()
    ]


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
    keys = [
        key for key in ("rendered", "unmatched", "psnr", "ssim", "lpips", "depth_agreement") if videos["model"][key]
    ]
    figure = Figure((11.5, 3 * -(-len(keys) // 3)), layout="constrained")
    file = io.BytesIO()
    for index, key in enumerate(keys):
        axes = figure.add_subplot(-(-len(keys) // 3), 3, index + 1, title=MEASURES[key], xlabel="Second")
        for colour, (name, scores) in enumerate(videos.items()):
            points = [
                (n + 1, *row[key].values()) for n, row in enumerate(scores["by_second"]) if row[key] and scores[key]
            ]
            if points:
                second, value, low, high = np.array(points).T
                axes.plot(second, value, f"C{colour}.-", label=name)
                axes.fill_between(second, low, high, color=f"C{colour}", alpha=0.15, linewidth=0)
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(file, format="svg")
    return (
        f'<h2>Over time</h2><img alt="The scores in each second" src="{_data_url("image/svg+xml", file.getvalue())}">'
    )


def videos_of(metrics: dict[str, Any]) -> dict[str, dict]:
    """Returns the scores of the model and of each baseline, by name."""
    return {"model": metrics, **metrics["baselines"]}


def details(metrics: dict[str, Any]) -> Table:
    """Returns a table of the model's scores that are not among `MEASURES`."""
    names = [
        key for key, value in metrics.items() if isinstance(value, dict) and "value" in value and key not in MEASURES
    ]
    return [["Measure", "Model"]] + [[name.replace("_", " "), cell(metrics[name])] for name in names]


def write(path: Path, metrics: dict[str, Any], video: Path) -> None:
    """Writes the HTML report of `metrics`, with the comparison `video` embedded."""
    videos = videos_of(metrics)
    count = len(metrics["stretches"])
    parts = [
        f"<!doctype html><meta charset=utf-8><title>Evaluation</title><style>{_STYLE}</style><h1>Evaluation</h1>",
        f"<p>{count} segments, with {metrics['scored_players']:,} scored players.",
        "Brackets are 95% bootstrap intervals over segments.</p>",
        _as_html("Scores", table(videos)),
        "<h2>The first segment</h2><p>A column for each view. From the top: recorded, autoencoded, generated.</p>",
        f'<video controls loop muted src="{_data_url("video/mp4", video.read_bytes())}"></video>',
        _over_time(videos) if metrics["by_second"] else "",
    ]
    for key, title in (("before_30_s", "Before 30 s"), ("after_30_s", "After 30 s")) if metrics["after_30_s"] else ():
        parts.append(_as_html(title, table({name: scores[key] for name, scores in videos.items()})))
    settings = [["Setting", "Value"]] + [
        [key, str(metrics[key])] for key in _SETTINGS + _NETWORKS if metrics.get(key) is not None
    ]
    path.write_text("\n".join([*parts, _as_html("More", details(metrics)), _as_html("Settings", settings)]), "utf-8")
