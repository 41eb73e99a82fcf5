import base64
import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import pytest

from tests import counter_strike as cs
from tests.small import SHIPPED_CLOCK, shipped_model, shipped_round
from wc_jax.cli.main import main
from wc_jax.data import layout
from wc_jax.data.recordings import Recordings
from wc_jax.evaluation import held_out, pretrained
from wc_jax.system import video
from wc_jax.weights import bundle

REQUIRED = "f1", "rendered", "unmatched", "psnr", "ssim", "depth_agreement", "position_error"


def evaluate(out, *options):
    main(["evaluate", "--out", str(out), *map(str, options)])
    return json.loads((out / "metrics.json").read_text())


def test_stretches_take_turns_by_round_and_have_their_own_pictures():
    recordings = Recordings.open(bundle.locate(bundle.ROUNDS))
    segment_ids = held_out.segment_ids(recordings, 32, SHIPPED_CLOCK, limit=3)
    assert [(place.round.match, place.start) for place in segment_ids] == [(1, 0), (1, 32), (9, 0)]
    _, case, _ = held_out.examples(recordings, segment_ids, SHIPPED_CLOCK, shipped_model().autoencoder)
    np.testing.assert_array_equal(case.recorded[2], shipped_round().video(2, (120, 160), 33, start=32))


def test_a_video_that_ends_a_frame_before_its_table_has_no_segment_past_its_end(tmp_path):
    game_round = shipped_round()
    root = shutil.copytree(game_round.root, tmp_path / "rounds")
    frames = game_round.latent_frames(0, SHIPPED_CLOCK) - 1
    with video.video_writer(game_round.id.file(root, 0, "video.mp4"), game_round.game.fps, (120, 160)) as append:
        append(game_round.video(0, (120, 160), frames))
    found = held_out.segment_ids(Recordings.open(root), frames // 4, SHIPPED_CLOCK)
    assert [place.slots for place in found if place.round == game_round.id] == [(0, 1, 2, 3)] * 3 + [(1, 2, 3)]


@pytest.mark.slow
def test_the_shipped_model_draws_players_from_their_states_and_stays_on_the_map(tmp_path):
    on = evaluate(first := tmp_path / "<b>", "--scene", "off", "--stretches", 1, "--clips")
    off = evaluate(tmp_path / "off", "--field", "off", "--scene", "off", "--stretches", 1, "--against", first)
    assert all(on[name].keys() == {"value", "count"} and on[name]["count"] == 1 for name in REQUIRED)
    assert on["f1"]["value"] > 2 * on["f1_by_chance"]["value"]
    assert on["rotation_error"] is None
    assert 0 < on["position_error"]["value"] < 64
    assert on["rendered"]["value"] >= max(0.8, 5 * off["rendered"]["value"])
    assert off["f1_difference"]["value"] < -0.5
    still = on["baselines"]["first_frame"]
    assert on["by_second"][9]["psnr"]["value"] >= max(20, still["by_second"][9]["psnr"]["value"] + 4)
    assert on["ssim"]["value"] > still["ssim"]["value"]
    assert on["depth_agreement"]["value"] > on["depth_agreement_by_chance"]["value"] + 0.1
    assert [video.describe(path).frames for path in (first / "clips").iterdir()] == [175] * 4

    page = (tmp_path / "off" / "report.html").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;" in page
    movie, plots = (base64.b64decode(data) for data in re.findall(r'src="(?:data:.*?;base64,)?(.*?)"', page))
    assert movie == (tmp_path / "off" / "comparison.mp4").read_bytes()
    assert b"<svg" in plots


@pytest.mark.slow
def test_a_model_whose_blocks_are_not_finite_is_not_scored(tmp_path):
    huge = jax.tree.map(lambda x: np.full(x.shape, 1e30, np.float32), shipped_model().bundle.params)
    bundle.save(tmp_path / "model", dataclasses.replace(shipped_model().bundle, params=huge))
    with pytest.raises(SystemExit, match="--model: gave a block that is not finite"):
        evaluate(tmp_path / "out", "--model", tmp_path / "model", "--scene", "off", "--seconds", 1)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    """Tiny random ones, in the Hub's layout."""
    transformers = pytest.importorskip("transformers")
    root = tmp_path_factory.mktemp("networks")
    pytest.importorskip("torch").manual_seed(0)
    vit = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic")
    yolos = transformers.YolosConfig(**vit, image_size=[32, 32], num_detection_tokens=3, id2label={0: "person"})
    transformers.ResNetModel(resnet).save_pretrained(root / "perceptual")
    transformers.VideoMAEModel(transformers.VideoMAEConfig(**vit, image_size=32, num_frames=4)).save_pretrained(
        root / "fvd"
    )
    transformers.YolosForObjectDetection(yolos).save_pretrained(root / "detector")
    return root


@pytest.mark.slow
def test_the_perceptual_distance_grows_with_the_damage(networks):
    frames = shipped_round().video(0, (72, 96), 4)
    perceptual = pretrained.Perceptual(str(networks / "perceptual"))
    same, slight, heavy = (perceptual(frames[:, ::n, ::n].repeat(n, 1).repeat(n, 2), frames).mean() for n in (1, 2, 8))
    assert 0 == same < slight < heavy


@pytest.mark.slow
def test_the_authors_evaluation_data_is_scored_with_pretrained_networks(networks, tmp_path):
    cs.write_release(tmp_path / "release", tmp_path / "model", cs.FRAME, stage=2, dtype="float32", solver_steps=2)
    cs.write_published_round(tmp_path, "eval", layout.RoundId(2392774, "de_dust2", 9), [5, 6], (8, 10, 48))
    (data := tmp_path / "examples" / "data" / "eval").joinpath("first_latents").rename(data / "latents")
    options = [f"--{path.name}={path}" for path in networks.iterdir()]
    metrics = evaluate(tmp_path / "out", "--model", tmp_path / "model", "--data", data, "--seconds", 1, *options)
    assert metrics["stretches"] == ["2392774-de_dust2-r09:0+4"]
    decoded = metrics["baselines"]["autoencoded"]  # With no video, it is also the recording.
    assert decoded["perceptual"]["value"] == 0 < metrics["perceptual"]["value"]
    assert decoded["fvd"]["value"] < 1e-3 * metrics["fvd"]["value"]
    assert all(str(path) in (tmp_path / "out" / "report.html").read_text() for path in networks.iterdir())
