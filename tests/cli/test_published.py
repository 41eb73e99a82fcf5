"""The authors' weights and rounds, as small files in the Hub's layout."""

import json
import re
import shutil

import av
import numpy as np
import pytest

from tests import counter_strike as cs
from tests import hub as mock
from wc_jax.cli.main import main
from wc_jax.data import layout
from wc_jax.weights import bundle, hub, sources, state_bundle, tensors

SIZE = (384, 672)
MODEL = f"hf://{hub.RELEASE}"
GENERATOR = "worldcast_4step_bf16.safetensors"
VAE = "vae/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    scratch = tmp_path_factory.mktemp("scratch")
    release = root / hub.RELEASE
    cs.write_release(release, scratch / "4", SIZE)
    cs.write_release(scratch / "earlier", scratch / "2s", SIZE, stage=2)
    shutil.copy(scratch / "earlier" / "worldcast_stage2.safetensors", release / "worldcast_stage2s.safetensors")
    cs.write_vae(root / hub.WAN_DIFFUSERS / VAE, SIZE)
    cs.write_published_round(release, "mirage_r16", layout.RoundId(2393226, "de_mirage", 16), [0, 1], (24, 42, 48))
    cs.write_published_round(release, "dust2_r09", layout.RoundId(2392774, "de_dust2", 9), [5], (24, 42, 48))
    return root


@pytest.fixture
def downloads(site, tmp_path, monkeypatch):
    """Serves the small release, and has its hashes be the published ones."""
    for repo, name in hub.PUBLISHED_HASHES:
        monkeypatch.setitem(hub.PUBLISHED_HASHES, (repo, name), (mock.digest(site / repo / name),))
    with mock.serving(site, tmp_path / "cache", monkeypatch) as names:
        yield names


def contents(path):
    return {name: (x.shape, x.dtype, np.asarray(x).tobytes()) for name, x in tensors.read(path).items()}


def test_import_then_export_gives_back_the_same_tensors(site, downloads, tmp_path, capsys):
    main(["convert", MODEL, "--out", str(tmp_path / "bundle")])
    assert re.search(r"Downloading 6 file\(s\), 0\.\d\d GB", capsys.readouterr().out)
    main(["convert", str(tmp_path / "bundle"), "--out", str(tmp_path / "again")])
    assert len(files := list((tmp_path / "again").iterdir())) == 5
    assert all(contents(path) == contents(site / hub.RELEASE / path.name) for path in files)
    model = bundle.load(tmp_path / "bundle")
    assert state_bundle.load(tmp_path / "bundle" / "state", model).spec.cells.cells[1] == (2, -1, 0, 0)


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
    folder = shutil.copytree(site / hub.RELEASE, tmp_path / "copy", ignore=shutil.ignore_patterns("examples"))
    tensors.write(folder / GENERATOR, change(tensors.read(site / hub.RELEASE / GENERATOR)))
    main(["convert", str(folder), "--autoencoder", str(site / hub.WAN_DIFFUSERS), "--out", str(tmp_path / "out")])
    shutil.rmtree(folder)
    made = contents(tmp_path / "out" / "generator.safetensors")
    shutil.rmtree(tmp_path / "out")
    return made


def test_the_earlier_names_give_the_same_bundle(site, tmp_path):
    earlier = {"controls.": "action.", ".control_adaln.": ".action_adaln.", "observer_signals.": "obs_signal."}
    earlier["ray_embedding.mlp."] = "rays.ray_mlp."

    def change(found):
        pattern = "|".join(map(re.escape, earlier))
        renamed = {re.sub(pattern, lambda match: earlier[match[0]], name): x for name, x in found.items()}
        return renamed | {"visibility_head.norm.weight": np.ones(16, np.float32)}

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
        ("memory", r"3 client\(s\) on a device need about .* use a larger device"),
        ("round", "has no round 'mirage_r61'; name one of dust2_r09, mirage_r16"),
        ("repository", "hf://nobody/nothing: cannot be fetched"),
    ],
)
def test_a_rollout_that_cannot_work_stops_before_downloading(downloads, tmp_path, monkeypatch, problem, message):
    monkeypatch.setattr(sources, "client_mesh", lambda _: np.zeros(1))
    if problem == "hash":
        monkeypatch.setitem(hub.PUBLISHED_HASHES, (hub.RELEASE, GENERATOR), ("0" * 64,))
    elif problem == "memory":
        monkeypatch.setattr(sources.devices, "memory_bytes", lambda: 1000)
    model = "hf://nobody/nothing" if problem == "repository" else MODEL
    name = "r61" if problem == "round" else "r16"
    with pytest.raises(SystemExit, match=message):
        main(["rollout", "--model", model, "--round", f"mirage_{name}", "--out", str(tmp_path / "out")])
    assert not downloads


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
def test_distilling_takes_its_weights_and_its_rounds_from_the_hub(downloads, train, tmp_path):
    settings = {f"model.generator.{key}": value for key, value in cs.SIZES.items()}
    settings |= {"steps": 3, "generator_every": 2, "batch_size": 4, "frames": 5, "sample_every": 0, "log_every": 1}
    settings |= {"validate_every": 0}
    train(4, tmp_path / "run", "paper", data=MODEL, init=MODEL, teacher=MODEL, critic=MODEL, **settings)
    assert cs.losses(tmp_path / "run")["generator_loss"] > 0
    before, after = (
        bundle.load(name).params["head"]["head"] for name in (sources.model(MODEL), tmp_path / "run/model")
    )
    assert 0 < np.abs(after["kernel"] - before["kernel"]).max() < 1e-3
