import functools
import re
import shutil
import threading

import chex
import jax
import numpy as np
import pytest

from tests.small import SHIPPED_CLOCK
from wc_jax.cli.main import main
from wc_jax.data import dataset, loader, raycast
from wc_jax.data.clips import AFTER_RECENT
from wc_jax.data.dataset import TrainingSet
from wc_jax.data.index import Index, balanced_weights
from wc_jax.data.recordings import Recordings
from wc_jax.game import DOOM
from wc_jax.weights import bundle
from wc_jax.world.frames import take

RECORDINGS = Recordings.open(bundle.locate(bundle.ROUNDS))
MESH = RECORDINGS.find(None).mesh


def test_a_window_holds_what_a_client_starting_there_would_be_given(training_set):
    data = TrainingSet.open(training_set)
    id = RECORDINGS.split(held_out=True)[0]
    game_round = RECORDINGS.round(id)
    clips = list(data.split(dataset.HELD_OUT).clips)
    opening = game_round.segment(0, 41, SHIPPED_CLOCK).table.states.position
    (clip,) = [
        clip for clip in clips if clip.info.slot == 2 and np.array_equal(clip.frames.players.states.position, opening)
    ]
    window = loader.cut_window(clip, first=7, start=8, frames=9).frames

    replay = game_round.replay([2], game_round.segment(7, 9, SHIPPED_CLOCK), window.latents[None, :1])
    chex.assert_trees_all_equal(
        window.controls.replace(state_input=None), take(replay.inputs.controls, 0).replace(state_input=None)
    )
    np.testing.assert_array_equal(window.controls.state_input, replay.inputs.controls.state_input[0])
    chex.assert_trees_all_equal(window.players.replace(history=None), replay.players.without_path())
    np.testing.assert_array_equal(window.visible[1:], replay.inputs.visible[0, 1:])
    latents = data.autoencoder.encode(game_round.video(2, (120, 160), 9, start=7))
    np.testing.assert_allclose(window.latents, latents, rtol=2e-3, atol=1e-3)


def test_no_match_is_in_both_splits(training_set):
    def places(split):
        return {
            row.tobytes()
            for clip in TrainingSet.open(training_set).split(split).clips
            for row in clip.frames.players.states.position
        }

    assert places(dataset.HELD_OUT)
    assert not places(dataset.TRAIN) & places(dataset.HELD_OUT)


def test_a_batch_depends_only_on_seed_and_step(training_set):
    split = TrainingSet.open(training_set).split(dataset.TRAIN)
    draw = loader.windows(split, np.ones(len(split.clips)), frames=9, detach=0.5)
    whole, end, other = (
        list(loader.batches(lambda _: draw, start, stop=5, seed=seed, rows=range(4)))
        for seed, start in ((0, 0), (0, 3), (1, 4))
    )
    chex.assert_trees_all_equal(end, whole[3:])
    assert not np.array_equal(other[0].frames.latents, whole[4].frames.latents)


@pytest.mark.slow
def test_worker_processes_load_the_batches_that_threads_do(training_set):
    split = TrainingSet.open(training_set).split(dataset.TRAIN)
    draw = loader.windows(split, np.ones(len(split.clips)), frames=9, detach=0.5)
    load = functools.partial(loader.batches, lambda _: draw, 2, stop=7, seed=0, rows=range(1, 4))
    chex.assert_trees_all_equal(jax.tree.map(np.array, list(load(workers=2))), list(load()))


def test_a_memory_block_is_a_teammates_and_shows_the_marked_tokens_where_the_recent_frames_do_not(training_set):
    split = TrainingSet.open(training_set).split(dataset.TRAIN)
    marked = 0
    covered = 0
    known = 0
    for index, block in np.argwhere(split.index.has_memory[:, AFTER_RECENT])[::8]:
        clip = split.clips[int(index)]
        choice = take(clip.choices, (AFTER_RECENT, block))
        target = slice(1 + 4 * block, 5 + 4 * block)
        source = split.clips[int(index + choice.source)]
        assert source.info.slot == clip.info.slot ^ 1
        rays = raycast.view_rays(clip.frames.cameras[target], np.array([DOOM.tan_h, DOOM.tan_v]), (6, 8))
        points = (rays[0] + MESH.cast(*rays)[0][..., None] * rays[1])[choice.mask]
        shown, lately = (
            raycast.in_frustum(cameras, clip.frames.controls.tan_half_fov[0], points)
            & (MESH.cast(cameras[:, None, :3, 3], points - cameras[:, None, :3, 3])[0] > 0.9)
            for cameras in (source.frames.cameras[choice.start :][:4], clip.frames.cameras[target.start - 4 :][:4])
        )
        marked = marked + len(points)
        covered = covered + shown.any(0).sum()
        known = known + lately.any(0).sum()
    assert covered == marked > 100
    assert known < 0.02 * marked


def test_weighted_clips_give_every_map_the_same_share():
    rng = np.random.default_rng(0)
    index = Index(
        rng.choice(3, 1000, p=[0.7, 0.2, 0.1]), rng.poisson(0.1, 1000) * 300 + rng.poisson(2, 1000), None, None, None
    )
    weights = balanced_weights(index)
    np.testing.assert_allclose(np.bincount(index.map_id, weights) / weights.sum(), 1 / 3, rtol=1e-3)


def test_preparing_again_restores_only_what_is_missing(training_set, tmp_path):
    copy = shutil.copytree(training_set, tmp_path / "set")
    shutil.rmtree(copy / "held_out-00000")
    (copy / dataset.MANIFEST).unlink()
    kept = (copy / "train-00000" / "dataset_info.json").stat().st_mtime_ns
    main(["prepare", bundle.ROUNDS, "--out", str(copy)])
    assert (copy / "train-00000" / "dataset_info.json").stat().st_mtime_ns == kept
    chex.assert_trees_all_equal(
        *(list(TrainingSet.open(root).split(dataset.HELD_OUT).clips) for root in (copy, training_set))
    )


def test_each_unusable_file_is_named_and_counted_and_the_rest_is_prepared(tmp_path, capsys):
    recordings = Recordings.open(shutil.copytree(RECORDINGS.root, tmp_path / "rounds"))
    for round_id in recordings.split(held_out=True):
        shutil.rmtree(round_id.folder(recordings.root))
    first, second = map(recordings.round, recordings.split(held_out=False))
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    damage = {
        first.file(0, "video.mp4"): (lambda data: data[: len(data) // 2], "lasts|cannot be read"),
        first.file(1, "ticks.parquet"): (lambda data: data[: len(data) // 2], "cannot be read as a tick table"),
        first.file(2, "visibility.npz"): (lambda data: data[: len(data) // 2], "cannot be read"),
        second.file(0, "video.mp4"): (lambda data: b"", "is empty"),
        second.file(1, "video.mp4"): (lambda data: pointer, "is a Git LFS pointer"),
        second.file(2, "ticks.parquet"): (lambda data: pointer, "is a Git LFS pointer"),
    }
    for path, (change, _) in damage.items():
        path.write_bytes(change(path.read_bytes()))

    main(["prepare", str(recordings.root), "--out", str(tmp_path / "set")])
    skipped = capsys.readouterr().err
    with pytest.raises(SystemExit, match="has 6 problem"):
        main(["check", str(recordings.root), "--out", str(tmp_path / "check")])
    for output in (skipped, capsys.readouterr().out):
        assert all(re.search(f"{re.escape(str(path))}: ({cause})", output) for path, (_, cause) in damage.items())
    data = TrainingSet.open(tmp_path / "set")
    assert sorted(data.manifest.skipped.values()) == [2, 4]
    assert {int(clip.info.slot) for clip in data.split(dataset.TRAIN).clips} == {3}


def test_the_examples_of_a_batch_are_loaded_at_the_same_time():
    everyone = threading.Barrier(8, timeout=60)

    def sampler(rng, view):
        everyone.wait()
        return rng.random()

    (batch,) = loader.batches(lambda _: sampler, 0, stop=1, seed=0, rows=range(8))
    assert len(set(batch)) == 8
