import functools
import shutil

import chex
import numpy as np
import pytest

from data_pipeline import dataset, loader
from data_pipeline.dataset import TrainingSet
from data_pipeline.recordings import Recordings
from wc_jax.cli.main import main
from wc_jax.weights import bundle
from wc_jax.world.frames import take

RECORDINGS = Recordings.open(bundle.locate(bundle.ROUNDS))


def test_a_window_holds_what_a_client_starting_there_would_be_given(training_set):
    data = TrainingSet.open(training_set)
    id = RECORDINGS.split(held_out=True)[0]
    played, clips = RECORDINGS.round(id), list(data.clips(dataset.HELD_OUT))
    opening = played.stretch(0, 41).table.states
    (clip,) = [clip for clip in clips if clip.seat.slot == 2 and np.array_equal(clip.frames.players.states, opening)]
    window = loader.cut_window(clip, first=7, start=8, frames=9).frames

    replay = played.replay([2], played.stretch(4 * 7, 9), (48, 64))
    chex.assert_trees_all_equal(
        window.controls.replace(ticks=None), take(replay.inputs.controls, 0).replace(ticks=None)
    )
    np.testing.assert_array_equal(window.controls.ticks, replay.inputs.controls.ticks[0])
    chex.assert_trees_all_equal(window.players.replace(history=None), replay.players.replace(path=None))
    np.testing.assert_array_equal(window.visible[1:], replay.inputs.visible[0, 1:])
    latents = data.autoencoder.encode(played.video(2, (48, 64), 33, start=4 * 7))
    np.testing.assert_allclose(window.latents, latents, rtol=2e-3, atol=1e-3)


def test_no_match_is_in_both_splits(training_set):
    def places(split):
        return {
            row.tobytes() for clip in TrainingSet.open(training_set).clips(split) for row in clip.frames.players.states
        }

    assert places(dataset.HELD_OUT)
    assert not places(dataset.TRAIN) & places(dataset.HELD_OUT)


def test_a_batch_depends_only_on_seed_and_step(training_set):
    clips = TrainingSet.open(training_set).clips(dataset.TRAIN)
    draw = functools.partial(loader.draw_window, frames=9, detach=0.5)
    steps = len(clips) // 4 + 3  # Into the second epoch.
    whole = list(loader.batches(clips, 0, 4, draw, 0, steps))
    chex.assert_trees_all_equal(list(loader.batches(clips, 0, 4, draw, steps - 2, steps)), whole[-2:])
    assert not np.array_equal(next(loader.batches(clips, 1, 4, draw, 0, 1)).frames.latents, whole[0].frames.latents)


def test_preparing_again_restores_only_what_is_missing(training_set, tmp_path):
    copy = shutil.copytree(training_set, tmp_path / "set")
    shutil.rmtree(copy / "held_out-00000")
    (copy / dataset.MANIFEST).unlink()
    kept = (copy / "train-00000" / "dataset_info.json").stat().st_mtime_ns
    main(["prepare", bundle.ROUNDS, "--out", str(copy)])
    assert (copy / "train-00000" / "dataset_info.json").stat().st_mtime_ns == kept
    chex.assert_trees_all_equal(
        *(list(TrainingSet.open(root).clips(dataset.HELD_OUT)) for root in (copy, training_set))
    )


@pytest.mark.parametrize("name", ["video.mp4", "ticks.parquet", "visibility.npz"])
def test_a_truncated_file_is_named_and_leaves_no_finished_set(tmp_path, name):
    recordings = Recordings.open(shutil.copytree(RECORDINGS.root, tmp_path / "rounds"))
    path = recordings.round(recordings.split(held_out=False)[0]).file(0, name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(SystemExit, match=f"player=00/{name}: "):
        main(["prepare", str(recordings.root), "--out", str(tmp_path / "set")])
    assert not list((tmp_path / "set").glob("train*"))
    assert not (tmp_path / "set" / dataset.MANIFEST).exists()
