"""The authors' weights and rounds, as small files in the Hub's layout."""

import dataclasses
import json
import re
import shutil
import types

import av
import jax
import numpy as np
import pytest
from huggingface_hub import constants

import wc_jax
from tests import counter_strike as cs
from tests import hub as mock
from tests import runs
from tests.paper import load_config
from wc_jax.api.loading import load_with_round
from wc_jax.api.memory import Needs
from wc_jax.cli.main import main
from wc_jax.data import layout, published
from wc_jax.models.autoencoders.tae import TinyVae
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.state.spec import Tracking
from wc_jax.parallel import devices, pod
from wc_jax.system.paths import cache_folder
from wc_jax.training.jobs.parents import load_parent
from wc_jax.weights import bundle, convert, hub, release, sources, state_bundle, tensors, torch_names

SIZE = (384, 672)
MODEL = f"hf://{release.REPO}"
GENERATOR = "worldcast_4step_bf16.safetensors"
VAE = "vae/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    cs.write_site(root, tmp_path_factory.mktemp("scratch"), SIZE)
    return root


@pytest.fixture
def downloads(site, tmp_path, monkeypatch):
    """Serves the small release, and has its hashes be the published ones."""
    for name in release.HASHES:
        monkeypatch.setitem(release.HASHES, name, (mock.digest(site / release.REPO / name),))
    with mock.serving(site, tmp_path / "cache", monkeypatch) as names:
        yield names


def on_a_card(monkeypatch, gigabytes):
    """Has the small files count as the real ones, on one device of that size."""
    monkeypatch.setattr(release, "GENERATOR_BYTES", 0)
    monkeypatch.setattr(devices, "memory_bytes", lambda: int(devices.USABLE_MEMORY * gigabytes * 1e9))
    monkeypatch.setattr(pod, "memory_bytes", devices.memory_bytes)
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)


def contents(path):
    return {name: (x.shape, x.dtype, np.asarray(x).tobytes()) for name, x in tensors.read(path).items()}


def test_import_then_export_gives_back_the_same_tensors(site, downloads, tmp_path, capsys):
    main(["convert", MODEL, "--out", str(tmp_path / "bundle")])
    assert re.search(r"Downloading 6 file\(s\), 0\.\d\d GB", capsys.readouterr().out)
    main(["convert", str(tmp_path / "bundle"), "--out", str(tmp_path / "again")])
    assert len(files := list((tmp_path / "again").iterdir())) == 5
    assert all(contents(path) == contents(site / release.REPO / path.name) for path in files)
    model = bundle.load(tmp_path / "bundle")
    assert state_bundle.load(tmp_path / "bundle" / "state", model).spec.cells.cells[1] == (2, -1, 0, 0)


def test_the_authors_model_tracks_positions_as_the_paper_does_and_doom_keeps_to_its_floor(downloads):
    assert wc_jax.load(MODEL).client()[0].state_spec.tracking == Tracking()
    assert wc_jax.load(MODEL, tracking="steady").client()[0].state_spec.tracking.steady
    assert wc_jax.load("doom").client()[0].state_spec.tracking.steady


def test_a_model_that_would_come_back_as_another_is_not_exported(downloads, tmp_path):
    main(["convert", MODEL, "--out", str(tmp_path / "bundle")])
    path = tmp_path / "bundle" / "bundle.json"
    path.write_text(path.read_text().replace('"injector_block": 1', '"injector_block": 0'))
    with pytest.raises(SystemExit, match="injector_block is 0, not 1, which the authors' files cannot say"):
        main(["convert", str(tmp_path / "bundle"), "--out", str(tmp_path / "again")])


def test_a_model_is_downloaded_and_converted_once(downloads):
    folder = sources.model(MODEL)
    count = len(downloads)
    written = (bundle.locate(folder) / "generator.safetensors").stat().st_mtime_ns
    assert (sources.model(MODEL), len(downloads)) == (folder, count)
    assert (bundle.locate(folder) / "generator.safetensors").stat().st_mtime_ns == written


def rewritten(site, tmp_path, change):
    """Converts a copy of the release, with its generator's tensors changed."""
    folder = shutil.copytree(site / release.REPO, tmp_path / "copy", ignore=shutil.ignore_patterns("examples"))
    tensors.write(folder / GENERATOR, change(tensors.read(site / release.REPO / GENERATOR)))
    main(["convert", str(folder), "--autoencoder", str(site / release.WAN_DIFFUSERS), "--out", str(tmp_path / "out")])
    shutil.rmtree(folder)
    made = contents(tmp_path / "out" / "generator.safetensors")
    shutil.rmtree(tmp_path / "out")
    return made


def test_the_earlier_names_with_comfyuis_prefix_give_the_same_bundle(site, tmp_path):
    earlier = {"controls.": "action.", ".control_adaln.": ".action_adaln.", "observer_signals.": "obs_signal."}
    earlier["ray_embedding.mlp."] = "rays.ray_mlp."

    def change(found):
        pattern = "|".join(map(re.escape, earlier))
        renamed = {re.sub(pattern, lambda match: earlier[match[0]], name): x for name, x in found.items()}
        renamed["visibility_head.norm.weight"] = np.ones(16, np.float32)
        return {f"model.diffusion_model.{name}": x for name, x in renamed.items()}

    assert rewritten(site, tmp_path, change) == rewritten(site, tmp_path, dict)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("blocks.1.ffn.0.bias", None, "is missing"),
        ("patch_embedding.weight", None, "is missing"),
        ("blocks.1.extra", np.zeros(1, np.float32), "is unexpected"),
        ("head.head.bias", np.zeros(1, np.float32), r"has shape \[1\]"),
    ],
)
def test_a_wrong_tensor_is_named_and_nothing_is_written(site, tmp_path, name, value, message):
    with pytest.raises(SystemExit, match=f"{GENERATOR}: tensor {name} {message}"):
        rewritten(site, tmp_path, lambda found: {k: v for k, v in (found | {name: value}).items() if v is not None})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("hash", f"{GENERATOR}: is not the file that its authors published"),
        ("memory", r"1 client\(s\) need about 15\.\d GB of a device, and this cpu has 14\.4; decode with taew2_2"),
        ("round", "has no round 'mirage_r61'; name one of dust2_r09, mirage_r16"),
        ("nothing", "hf://nobody/nothing: cannot be fetched"),
        ("gated", "hf://nobody/gated: is gated, .* `hf auth login`"),
    ],
)
def test_a_rollout_that_cannot_work_stops_before_downloading(downloads, tmp_path, monkeypatch, problem, message):
    if problem == "hash":
        monkeypatch.setitem(release.HASHES, GENERATOR, ("0" * 64,))
    elif problem == "memory":
        on_a_card(monkeypatch, 16)
    model = f"hf://nobody/{problem}" if problem in ("nothing", "gated") else MODEL
    name = "r61" if problem == "round" else "r16"
    with pytest.raises(SystemExit, match=message):
        main(["rollout", "--model", model, "--round", f"mirage_{name}", "--out", str(tmp_path / "out")])
    assert not downloads


def test_a_card_of_24_gb_passes_the_guard_and_runs_two_of_the_three_clients(downloads, monkeypatch):
    on_a_card(monkeypatch, 24)
    model, _ = load_with_round(MODEL, data=None, round="mirage_r16", clients=None)
    assert model.bundle.yaw_gain == 1.45
    assert Needs.of_release(WanVae(), eight_bits=None).most_clients(3, chips=1) == 2
    assert Needs.of_release(TinyVae(), eight_bits="fp8").most_clients(10, chips=1) == 5
    on_a_card(monkeypatch, 1)  # An estimate does not keep anyone from trying a model that is here already.
    load_with_round(MODEL, data=None, round="mirage_r16", clients=3)


def test_a_run_that_cannot_fit_stops_before_downloading(downloads, train, tmp_path, monkeypatch):
    on_a_card(monkeypatch, 24)
    with pytest.raises(SystemExit, match=r"does not fit the 21\.6 usable; it would on \d+ devices"):
        train(4, tmp_path / "run", "paper", data=MODEL)
    assert not downloads


def test_a_download_and_its_bundle_must_fit_the_disk_together(downloads, tmp_path, monkeypatch):
    size = sum(file.size for file in convert.plan(MODEL).files)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1.5 * size))
    with pytest.raises(SystemExit, match="its disk has"):
        main(["convert", MODEL, "--out", str(tmp_path / "out")])
    assert not downloads


def test_stage_4_takes_stage_3_from_a_repository(downloads):
    assert load_parent(dataclasses.replace(load_config(4), init=MODEL), "init").spec.stage == 3


@pytest.fixture
def authors_folder(site, tmp_path):
    """As their downloader leaves it."""
    torch = pytest.importorskip("torch")
    weights = tmp_path / "weights"
    shutil.copytree(site / release.REPO, weights / "worldcast", ignore=shutil.ignore_patterns("examples"))
    (vae := weights / "Wan2.2-TI2V-5B" / "Wan2.2_VAE.pth").parent.mkdir()
    found = tensors.read(site / release.WAN_DIFFUSERS / VAE)
    torch.save({name: torch.tensor(np.array(x)) for name, x in found.items()}, vae)
    return weights, vae


def test_the_authors_folder_converts_whole_without_a_network_if_its_pickle_is_theirs(
    authors_folder, tmp_path, monkeypatch
):
    weights, vae = authors_folder
    command = ["convert", str(weights), "--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match=r"Wan2\.2_VAE\.pth: is not the published"):
        main(command)
    monkeypatch.setitem(release.PICKLES, vae.name, mock.digest(vae))
    main(command)
    model = bundle.load(tmp_path / "out")
    assert model.autoencoder.fingerprint == cs.small_vae(SIZE).fingerprint
    assert state_bundle.load(tmp_path / "out" / "state", model).spec.cells.cells

    (weights / "worldcast" / "depth_head.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"but no depth_head\.safetensors"):
        main([*command[:-1], str(tmp_path / "other")])


def test_a_cache_that_another_program_has_filled_serves_offline(downloads, tmp_path, monkeypatch):
    for repo in (release.REPO, release.WAN_DIFFUSERS):
        files = hub.fetch([file for file in hub.listing(f"hf://{repo}").values() if "examples" not in file.name])
        (refs := next(x for x in files[0].parents if x.name == "snapshots").with_name("refs")).mkdir(exist_ok=True)
        (refs / "main").write_text(mock.COMMIT)
    shutil.rmtree(tmp_path / "cache" / "wc_jax" / "pins")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert bundle.load(sources.model(MODEL)).state


def test_a_revision_may_be_a_pull_request(downloads):
    assert list(hub.listing(f"{MODEL}@refs/pr/1/{GENERATOR}")) == [GENERATOR]
    assert hub.repository(f"{MODEL}@refs/pr/1/{GENERATOR}") == f"{MODEL}@refs/pr/1"


def test_the_authors_evaluation_data_is_held_out_whatever_its_matches(site, downloads, tmp_path):
    reserved = layout.RoundId(7, "de_dust2", 3)
    cs.write_published_round(tmp_path, "eval", reserved, [5], (2, 2, 48))
    data = shutil.copytree(tmp_path / "examples" / "data" / "eval", site / release.DATA_REPO / "eval")
    (data / "manifest.json").write_text(json.dumps({"sets": {"rounds": {"windows": [[f"{reserved}-p05", 0]]}}}))
    recordings = published.open_recordings(f"hf://{release.DATA_REPO}")
    assert recordings.split(held_out=True) == [reserved]
    assert list(recordings.find(None).views) == [5]


@pytest.mark.parametrize(
    ("stage", "preset", "parents"),
    [
        ("2s", "paper", ["2"]),
        (3, "paper", ["2s"]),
        (3, "paper_noscene", ["2"]),
        (3, "paper_lora", ["3"]),
        (4, "paper", ["3", "2"]),
    ],
)
def test_a_stage_starts_from_the_published_parents_by_default(downloads, stage, preset, parents):
    config = load_config(stage, preset)
    for role, parent in zip(("init", "teacher"), parents, strict=False):
        found = load_parent(config, role)
        assert release.GENERATORS[parent] in found.provenance["converted_from"][0]
        assert (found.spec.stage, found.spec.generator.ray_hidden > 0) == (int(parent[0]), parent != "2")


def test_a_damaged_download_is_named(downloads, tmp_path):
    (path,) = hub.fetch([hub.listing(MODEL)[GENERATOR]])
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(SystemExit, match=r"does not have the hash .* delete it"):
        main(["convert", MODEL, "--out", str(tmp_path / "out")])


def test_a_folder_without_weights_is_named(tmp_path):
    with pytest.raises(SystemExit, match=f"{tmp_path}: holds no bundle, and no .safetensors"):
        main(["convert", str(tmp_path), "--out", str(tmp_path / "out")])


@pytest.mark.slow
def test_one_command_goes_from_the_hub_to_a_video_beside_the_authors(downloads, tmp_path):
    main(
        [
            "rollout",
            "--model",
            MODEL,
            "--round",
            "mirage_r16",
            "--seconds",
            "2",
            "--clients",
            "1",
            "--out",
            str(tmp_path / "out"),
        ]
    )
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (summary["round"], summary["states"], summary["restarts"]) == ("2393226-de_mirage-r16", "predicted", 0)
    assert not any("dust2" in name for name in downloads)
    assert np.load(tmp_path / "out" / "client_0" / "latents.npy").shape == (9, 24, 42, 48)
    with av.open(str(tmp_path / "out" / "views.mp4")) as tiled:
        frames = [frame.to_ndarray(format="rgb24") for frame in tiled.decode()]
    assert len(frames) == 33
    np.testing.assert_allclose(frames[-1][-20, 20], (0, 0, 255), atol=12)


@pytest.mark.slow
def test_adapters_distil_from_the_hub_and_merge_into_a_model_that_exports(downloads, train, tmp_path):
    run = tmp_path / "run"
    settings = {"steps": 3, "generator_every": 2, "frames": 5, "accumulate": 1, "sample_every": 0, "validate_every": 0}
    train(4, run, "paper_lora", data=MODEL, **settings, log_every=1)
    assert cs.losses(run)["generator_loss"] > 0
    saved = runs.checkpoint(run, 3)
    assert saved["student"]["params"].keys() == saved["critic"]["params"].keys() == {"blocks", "state_injector"}

    main(["convert", str(run), "--out", str(tmp_path / "again")])
    names = sources.model(MODEL, stages=["3"]), run / "model", tmp_path / "again"
    before, after, again = (bundle.load(name).params for name in names)
    np.testing.assert_array_equal(after["head"]["head"]["kernel"], before["head"]["head"]["kernel"])
    factors = saved["student"]["ema"]["blocks"]["ffn"]["out"]
    change = factors["lora_down"] @ factors["lora_up"]
    assert change.any()
    parent = np.float32(before["blocks"]["ffn"]["out"]["kernel"])
    for merged in (after, again):
        np.testing.assert_allclose(merged["blocks"]["ffn"]["out"]["kernel"], parent + change, atol=1e-7)
    assert all(wc_jax.load(name).client()[0].predicts_states for name in names)  # With the parent's state model.
    main(["convert", str(run / "model"), "--out", str(tmp_path / "theirs")])
    assert (tmp_path / "theirs" / GENERATOR).exists()


def test_a_small_decoder_in_the_cache_is_used_and_named_unless_the_models_own_is_wanted(downloads, capsys):
    assert isinstance(wc_jax.load(MODEL).bundle.autoencoder.config, WanVae)
    assert "Decoding with Wan2.2's VAE" in "".join(capsys.readouterr())
    (folder := cache_folder() / "decoders").mkdir()
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, np.float16), TinyVae().param_shapes())
    tensors.write(folder / "taew2_2.safetensors", torch_names.export(zeros, renames=torch_names.AUTOENCODER))
    assert isinstance(wc_jax.load(MODEL).bundle.autoencoder.config, TinyVae)
    assert "taew2_2.safetensors" in "".join(capsys.readouterr())
    assert isinstance(wc_jax.load(MODEL, autoencoder=None).bundle.autoencoder.config, WanVae)
