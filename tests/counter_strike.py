"""Counter-Strike in its published layouts, made small: a synthetic OpenCS2 match, and a release with random weights."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import trimesh

from tests.small import random_params
from wc_jax.cli.main import main
from wc_jax.data import layout, raycast
from wc_jax.game import COUNTER_STRIKE as GAME
from wc_jax.models import presets
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.spec import ModelSpec, SamplingConfig
from wc_jax.models.state.cells import CellTable
from wc_jax.models.state.depth_head import DepthConfig
from wc_jax.models.state.spec import StateSpec
from wc_jax.models.state.state_model import StateModelConfig
from wc_jax.system.video import video_writer
from wc_jax.weights import bundle, release, state_bundle, tensors, torch_names
from wc_jax.world import geometry

SIZES = {"dim": 16, "heads": 1, "ffn_dim": 16, "layers": 2, "freq_dim": 8, "text_len": 4, "text_dim": 8}
SIZES |= {"control_hidden": 8, "adaln_rank": 4, "signal_hidden": 8, "ray_hidden": 16, "injector_hidden": 4}
ROOM = trimesh.creation.box(bounds=[(-200, -200, 0), (200, 200, 160)])
TO_GLTF = np.array([[0, 0.0254, 0, 0], [0, 0, 0.0254, 0], [0.0254, 0, 0, 0], [0, 0, 0, 1]])
TICKS = 680
FRAME = (128, 160)


def poses(slot):
    """[TICKS, 5]: each player walks a small circle, and turns."""
    angle = np.arange(TICKS) / 200 + slot * 0.63
    yaw = (np.arange(TICKS) * (0.5 + 0.1 * slot) + 70 * slot + 180) % 360 - 180
    return np.column_stack([120 * np.cos(angle), 120 * np.sin(angle), 0 * angle, yaw, 0 * angle]).astype(np.float32)


def cameras_of(poses):
    return np.asarray(geometry.camera(poses[:, :3], poses[:, 3], poses[:, 4], GAME.eye_height))


def write_ticks(path, slot, rows):
    """In OpenCS2's schema, but for the columns that nothing reads."""
    pose = poses(slot)
    count = len(rows)
    turn = (np.diff(pose[:, 3], prepend=pose[0, 3]) + 180) % 360 - 180
    floats = {"t": rows / 64, "delta_yaw": turn[rows], "delta_pitch": np.zeros(count)}
    floats |= dict(zip(("x", "y", "z", "yaw", "pitch"), pose[rows].T, strict=True))
    columns = {
        "tick": pa.array(118864 + rows, pa.int32()),
        "active": [["forward", "turn_left"] if row % 50 else None for row in rows],
        "input_weapon": pa.array(["ak47" if row % 7 else None for row in rows]).dictionary_encode(),
        "team_num": pa.array([2 + slot // 5] * count, pa.int8()),
        "is_alive": [True] * count,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns | {name: np.float32(values) for name, values in floats.items()}), path)


def write_video(path, slot, flash=slice(0)):
    """The room, with a pattern that is fixed to its walls."""
    cameras = cameras_of(poses(slot)[::2])
    eyes, rays = raycast.view_rays(cameras, np.array([GAME.tan_h, GAME.tan_v]), (36, 64))
    points = eyes + raycast.Mesh(ROOM.vertices, ROOM.faces).cast(eyes, rays)[0][..., None] * rays
    frames = (128 + 100 * np.sin(points @ np.array([[1, 0.5, 0], [1, -0.6, 1], [0.7, 1, 1]]) / 40)).astype(np.uint8)
    frames[flash] = 255
    with video_writer(path, 32, (36, 64)) as append:
        append(frames)


def write_match(root, match=1):
    """Slots 0, 1 and 5 are whole. 2 dies early, 3 has a broken video, 4 lacks some ticks and 9 is absent."""
    round_id = layout.RoundId(match, "de_mirage", 1)
    for slot in range(9):
        rows = {2: np.arange(300), 4: np.delete(np.arange(TICKS), [100, 660, 661])}.get(slot, np.arange(TICKS))
        write_ticks(round_id.file(root, slot, "ticks.parquet"), slot, rows)
        if slot <= 5:
            write_video(round_id.file(root, slot, "video.mp4"), slot, flash=slice(8, 16) if slot == 5 else slice(0))
    round_id.file(root, 3, "video.mp4").write_bytes(b"not a video")
    (root / "index").mkdir(exist_ok=True)
    sizes = [round_id.file(root, slot, "video.mp4").stat().st_size for slot in range(6)]
    row = {
        "match_id": match,
        "map_name": "de_mirage",
        "round": 1,
        "capture_start_tick": 118864,
        "video_frames": TICKS // 2,
    }
    rows = [row | {"player_slot": slot, "media_bytes": size} for slot, size in enumerate(sizes)]
    pq.write_table(pa.Table.from_pylist(rows), root / layout.OPENCS2_INDEX)
    scene = trimesh.Scene()
    scene.add_geometry(ROOM, transform=TO_GLTF)
    (root / "maps").mkdir(exist_ok=True)
    scene.export(root / "maps" / "de_mirage_world_collision_complete.glb")


def small_vae(size):
    config = WanVae(size=size, dim=2, decoder_dim=2, blocks=1)
    return Autoencoder(config, random_params(config))


def write_vae(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors.write(path, torch_names.export(small_vae(size).params, renames=torch_names.AUTOENCODER))


def prepare(folder, recordings, out):
    """The command, with the VAE in `folder`."""
    vae = "--autoencoder", folder / "vae.safetensors", "--size", *FRAME
    return list(map(str, ("prepare", recordings, "--out", out, *vae)))


def write_release(folder, scratch, size, stage=4, dtype="bfloat16", **sampling):
    """The authors' files, through our export. The parity tests tie its names and layouts to theirs."""
    vae = small_vae(size)
    model = dataclasses.replace(
        presets.PAPER, generator=GeneratorConfig(**SIZES, dtype=dtype), sampling=SamplingConfig(**sampling)
    )
    spec = ModelSpec(**vars(model), stage=stage, game=GAME, latent_shape=vae.config.latent_shape)
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16 if stage == 4 else np.float32), random_params(spec, stage))
    bundle.save(scratch, bundle.Bundle(spec, params, vae, np.ones((1, 4, 8), np.float32)))
    state = StateModelConfig(41, (8,) * 5, dim=16, layers=1, action_dim=8, action_layers=1, grid_channels=(8, 8))
    heads = StateSpec(
        dataclasses.replace(state, body=(8, 8), embeddings=(2, 2, 2), stage_hidden=8),
        DepthConfig(8, 1, 1, 8, 8),
        game=GAME,
        latent_shape=spec.latent_shape,
        cells=CellTable((256.0, 256.0, 64.0), ((0, 3, 1, 0), (2, -1, 0, 0), (2, 0, -1, 0))),
    )
    made = state_bundle.StateBundle(heads, random_params(heads), vae.fingerprint, {})
    state_bundle.save(scratch / bundle.STATE, made)
    main(["convert", str(scratch), "--out", str(folder)])


def write_published_round(folder, name, round_id, clients, latent_shape):
    root = folder / "examples" / "data" / name
    frames = TICKS // 2
    (root / "opencs2").mkdir(parents=True)
    for slot in range(10):
        write_ticks(round_id.file(root, slot, "ticks.parquet"), slot, np.arange(TICKS))
    for slot in clients:
        latents = np.random.default_rng(slot).normal(size=(1, 41, latent_shape[2], *latent_shape[:2]))
        seen = np.ones((10, frames), bool)
        zeros = np.zeros(frames, np.float16)
        scope = dict.fromkeys(("scoped_vis", "level", "corner_max", "center", "attack2", "weapon_id"), zeros)
        files = {
            "first_latents": {"win_000000": latents.astype(np.float16)},
            "vislabels": {"_binary_visible": seen, "_binary_eval_valid": seen},
            "obslabels/flashlabels": {"lum": zeros, "stride": 1, "hot_threshold": 0.85},
            "obslabels/scopelabels": scope | {"ncov": frames, "thresholds": (0.04, 0.08)},
        }
        for place, arrays in files.items():
            (root / place).mkdir(parents=True, exist_ok=True)
            np.savez(root / place / f"{round_id}-p{slot:02d}.npz", **arrays)
    (folder / "examples" / "expected").mkdir(exist_ok=True)
    with video_writer(folder / "examples" / "expected" / f"{name}.mp4", 16, (96, 336)) as append:
        append(np.full((9, 96, 336, 3), (0, 0, 255), np.uint8))


def write_site(root, scratch, size):
    """The authors' repository with two rounds, and Wan2.2's VAE, for tests/hub.py to serve."""
    folder = root / release.REPO
    write_release(folder, scratch / "4", size)
    write_release(scratch / "earlier", scratch / "2s", size, stage=2)
    whole = tensors.read(scratch / "earlier" / "worldcast_stage2.safetensors")
    without_scene = {name: x for name, x in whole.items() if not name.startswith(("ray_", "observer_"))}
    for stage, content in {"2": without_scene, "2s": whole, "3": whole}.items():
        tensors.write(folder / release.GENERATORS[stage], content, {"stage": stage})
    write_vae(root / release.WAN_DIFFUSERS / "vae/diffusion_pytorch_model.safetensors", size)
    shape = WanVae(size=size).latent_shape
    write_published_round(folder, "mirage_r16", layout.RoundId(2393226, "de_mirage", 16), [0, 1], shape)
    write_published_round(folder, "dust2_r09", layout.RoundId(2392774, "de_dust2", 9), [5], shape)


def losses(workdir):
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return {key: value for row in rows for key, value in row.items() if key.endswith("loss")}
