import numpy as np

from tests.parity.cases import cases
from wc_jax.evaluation import agreement, entities, intervals, pictures, scores
from wc_jax.game import COUNTER_STRIKE as GAME
from wc_jax.world import geometry
from wc_jax.world.frames import take
from wc_jax.world.players import PlayerState
from wc_jax.world.table import by_latent_frame


@cases("frame_metrics")
def test_frame_metrics(case):
    video, recorded = (case.latents(name)[1:].clip(0, 1) for name in ("in_generated", "in_recorded"))
    errors = pictures.frame_error(video, recorded, top=1)
    case.check("out_pixel_mse", errors.mean())
    case.check("out_psnr", pictures.psnr(errors))
    case.check("out_psnr_identical", pictures.psnr(pictures.frame_error(video, video, top=1)))
    case.check("out_ssim", pictures.ssim(video, recorded, top=1).mean())
    latents = (case.latents(name)[1:] for name in ("in_generated_latents", "in_recorded_latents"))
    case.check("out_latent_mse", pictures.frame_error(*latents, top=1).mean())


def view_of(array, c):
    """The view's frames [T, P, ...] of [P, R, ...]. Past the end, nobody is alive or visible."""
    padded = np.pad(array, [(0, 0), (0, c.first + c.count)] + [(0, 0)] * (array.ndim - 2))
    return padded[:, c.first : c.first + c.count].swapaxes(0, 1)


@cases("entity_view")
def test_entity_view(case):
    c = case.config
    visible = case["in_visible"].T.astype(bool)
    visible = np.pad(visible, ((0, (1 - len(visible)) % 4), (0, 0)))
    gate = view_of(by_latent_frame(visible, 4).any(1).repeat(4, 0)[3:].T, c)
    recorded, generated = (
        (
            PlayerState.from_columns(view_of(case[f"in_{states}_states"], c)),
            [found[found[:, 0] == frame, 1:] for frame in range(c.count)],
        )
        for states, found in (("recorded", case["in_recorded_detections"]), ("given", case["in_generated_detections"]))
    )
    rule = entities.Criterion((c.height, c.width), c.confidence, c.radius, c.min_side)
    judged = entities.judge(GAME, rule, c.observer, gate=gate, recorded=recorded, generated=generated)
    targets = np.isin(np.arange(gate.shape[1]), c.targets or range(gate.shape[1]))
    counts = judged.counts._replace(scored=judged.counts.scored & targets, rendered=judged.counts.rendered & targets)
    case.check("out_has_box", ~np.isnan(judged.boxes[..., 0]).T)
    case.check("out_boxes", np.nan_to_num(judged.boxes).swapaxes(0, 1))
    case.check("out_gate", gate.T)
    case.check("out_confirmed", judged.confirmed.T)
    case.check("out_recording_hits", judged.recording_hits.T)
    case.check("out_in_view", judged.crowding)
    case.check("out_frame_pairs", counts.scored.sum(1))
    case.check("out_frame_hits", counts.rendered.sum(1))
    case.check("out_counts", [x.sum() for x in counts])
    case.check("out_rates", np.ravel(scores.view_rates(take(counts, None))))


@cases("depth_agreement")
def test_depth_agreement(case):
    c = case.config
    poses = case["in_poses"]
    is_round = case.config.unit == "round"
    depth = np.where(case["in_recorded_depth"], case["in_recorded_depth"], np.nan).astype(np.float32)
    recorded, given = (
        np.asarray(
            geometry.camera(feet + case["in_eye_heights"][..., None] * (0, 0, 1), poses[..., 3], poses[..., 4], 0)
        )
        for feet in (poses[..., :3], case["in_positions"])
    )
    rows = agreement.list_comparisons(
        GAME, recorded, case["in_alive"].astype(bool), c.lengths, depth.shape[2:], is_round=is_round
    )
    true, counts = (
        agreement.count_cells(GAME, rows, *view) for view in ((recorded, depth), (given, depth * case["in_gain"]))
    )
    case.check("out_keys", np.stack(rows[:4], 1))
    case.check("out_recorded_counts", true / depth[0, 0].size)
    case.check("out_counts", counts / depth[0, 0].size)
    case.check("out_covisible", shared := agreement.covisible(rows, true))
    sums = agreement.by_frame(rows, counts, shared | (not is_round), depth.shape[1])
    parts = np.stack([part.sum(1) for part in np.split(sums, [round(4 * c.split_seconds)], 1)], 1)
    case.check("out_ratios", parts[..., 0] / np.where(parts[..., 1], parts[..., 1], np.nan))


@cases("frechet")
def test_frechet(case):
    case.check("out_distance", pictures.frechet(case["in_real"], case["in_fake"]))


@cases("bootstrap")
def test_bootstrap(case):
    draws = (case.config.draws, case.config.generator_seed)
    labels = case["in_clusters"]

    def over_views(values, statistic):
        clusters = [values[labels == label] for label in dict.fromkeys(labels[~np.isnan(values)])]
        return list(intervals.pooled(clusters, statistic, *draws).values())

    case.check("out_median", over_views(case["in_first"], np.median))
    case.check("out_mean", over_views(case["in_first"], np.mean))
    case.check("out_paired", over_views(case["in_first"] - case["in_second"], np.median))
    segments = [intervals.ratio(list(map(intervals.mean_terms, units)), *draws) for units in case["in_units"].T]
    case.check("out_units", np.array([list(segment.values()) for segment in segments]).T)
