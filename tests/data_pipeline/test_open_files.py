import dataclasses
import os
import shutil

import jax
import numpy as np

from wc_jax.data import dataset
from wc_jax.data.dataset import TrainingSet
from wc_jax.weights import tensors


def open_files():
    return len(os.listdir("/dev/fd"))


def test_the_tensors_of_a_file_hold_one_descriptor_and_only_while_they_live(tmp_path):
    saved = {str(number): np.full(16, number, np.float32) for number in range(300)}
    tensors.save(tmp_path / "many.safetensors", saved)
    before = open_files()
    loaded = tensors.load(tmp_path / "many.safetensors", saved)
    assert open_files() == before + 1
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, saved))
    del loaded
    assert open_files() == before


def test_a_set_of_many_parts_keeps_few_of_them_open(training_set, tmp_path):
    data = TrainingSet.open(training_set)
    (part,) = data.manifest.parts[dataset.TRAIN]
    assert len(list((training_set / part).glob("*.array_record*"))) == 1
    names = tuple(f"train-{number:05d}" for number in range(80))
    for name in names:
        shutil.copytree(training_set / part, tmp_path / name, copy_function=os.symlink)
    manifest = dataclasses.replace(data.manifest, parts={dataset.TRAIN: names})
    own = data.split(dataset.TRAIN).clips
    before = open_files()
    clips = dataclasses.replace(data, root=tmp_path, manifest=manifest).split(dataset.TRAIN).clips
    assert len(clips) == 80 * len(own)
    for index in range(0, len(clips), len(own) - 1):
        np.testing.assert_array_equal(clips[index].frames.latents, own[index % len(own)].frames.latents)
    assert open_files() <= before + 32
