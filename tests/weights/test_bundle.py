import dataclasses
import json

import chex
import pytest

from tests.small import normal, random_params, small_spec
from wc_jax.errors import InputError
from wc_jax.models.extensions import field_channels
from wc_jax.weights import bundle


@pytest.fixture
def saved(tmp_path):
    spec = dataclasses.replace(small_spec(3, generator={"text_dim": 6, "text_len": 4}), latent_shape=(6, 8, 96))
    made = bundle.Bundle(
        spec, random_params(spec), bundle.load(bundle.DEFAULT).autoencoder, normal(1, 4, 6), {"steps": 1}
    )
    bundle.save(tmp_path / "model", made)
    return tmp_path / "model", made


def test_a_bundle_loads_as_it_was_saved(saved):
    loaded = bundle.load(saved[0])
    made = saved[1]
    assert (loaded.spec, loaded.provenance) == (made.spec, made.provenance | {"generator_digest": made.digest})
    chex.assert_trees_all_equal(*((b.params, b.prompt, b.autoencoder) for b in (loaded, made)))


def test_weights_of_other_sizes_are_refused_by_name(saved):
    manifest = json.loads((saved[0] / "bundle.json").read_text())
    manifest["model"]["generator"]["ffn_dim"] = 8
    (saved[0] / "bundle.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"generator\.safetensors: tensor blocks/ffn/hidden/bias has shape"):
        bundle.load(saved[0])


def test_a_bank_that_would_compile_for_ever_is_refused(saved):
    manifest = json.loads((saved[0] / "bundle.json").read_text())
    manifest["model"]["sampling"]["bank"] = 100_000
    (saved[0] / "bundle.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="bank must be at most 512"):
        bundle.load(saved[0])


def test_a_bundle_is_refused_once_its_channels_function_has_changed(tmp_path, monkeypatch):
    """If `speed` itself is edited, users' bundles no longer open."""
    spec = dataclasses.replace(small_spec(3, generator={"field_channels": ("speed",)}), latent_shape=(6, 8, 96))
    hashes = {"channel speed": "8d9420dedf3bc462ced8f8c77443baa6884b921c73ca6dfeab68ce5ae55869ba"}
    bundle.save(
        tmp_path / "model",
        dataclasses.replace(bundle.load(bundle.DEFAULT), spec=spec, params=random_params(spec), provenance=hashes),
    )
    assert bundle.load(tmp_path / "model").spec == spec
    monkeypatch.setitem(field_channels.EXTRA_CHANNELS, "speed", normal)
    with pytest.raises(InputError, match="the function of its channel speed has changed"):
        bundle.load(tmp_path / "model")


def test_a_truncated_file_is_named(saved):
    path = saved[0] / "generator.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"generator\.safetensors: cannot be read"):
        bundle.load(saved[0])


def test_a_runs_folder_points_to_its_bundle(saved):
    with pytest.raises(InputError, match=f"not a bundle .* use {saved[0]}"):
        bundle.load(saved[0].parent)


@pytest.mark.parametrize(
    "stages", [{"stage2": 2, "stage2s": 2, "stage3": 3, "stage4": 4}, {"mini/teacher": 2, "mini/stage3": 3}]
)
def test_a_shipped_models_bundles_belong_together(stages):
    bundles = {name: bundle.load(f"shipped:{name}") for name in stages}
    assert {name: found.spec.stage for name, found in bundles.items()} == stages
    assert len({found.autoencoder.fingerprint for found in bundles.values()}) == 1


def test_the_shipped_files_fit_in_45_mb():
    assert sum(path.stat().st_size for path in bundle.SHIPPED.rglob("*") if path.is_file()) <= 45e6
