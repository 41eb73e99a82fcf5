"""Reading a map's meshes: plain ones in the game's units, and Counter-Strike's as Source2Viewer exports them."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from wc_jax.data import layout
from wc_jax.data.raycast import Mesh
from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.system.files import Record, require_content

_TO_GLTF = np.diag([0.0254, 0.0254, 0.0254, 1])[[1, 2, 0, 3]]  # From the engine's inches, with z up.
_MIN_STANDING = 0.2  # The least share of a round's positions that must be on the mesh.


def _parts(path: Path) -> list[tuple[str, np.ndarray, Any]]:
    """Returns the name, the transform and the triangles of each node of a binary glTF file."""
    require_content(path)
    try:
        scene = trimesh.load_scene(path, process=False)
    except (OSError, ValueError, IndexError, KeyError):
        raise InputError(f"{path}: is not a binary glTF mesh; export the map again") from None
    nodes = ((str(node), *scene.graph[node]) for node in scene.graph.nodes_geometry)
    return [
        (node, place, part) for node, place, key in nodes if isinstance(part := scene.geometry[key], trimesh.Trimesh)
    ]


def _joined(path: Path, parts: list[tuple[np.ndarray, trimesh.Trimesh]]) -> Mesh:
    """Returns one mesh of the transformed `parts`, without their degenerate triangles."""
    if not parts:
        raise InputError(f"{path}: has no solid triangles; export the map again")
    vertices, faces = trimesh.util.append_faces(
        [trimesh.transform_points(part.vertices, place) for place, part in parts], [part.faces for _, part in parts]
    )
    a, b, c = vertices[faces].swapaxes(0, 1)
    return Mesh(vertices, faces[np.linalg.norm(np.cross(b - a, c - a), axis=1) > 1e-7])


def read_plain(path: Path, scale: float = 1.0) -> Mesh:
    """Reads a mesh that is in the tick tables' units and axes, of which each is `scale` u."""
    return _joined(path, [(np.diag([scale] * 3 + [1]) @ place, part) for _, place, part in _parts(path)])


def read_collision(path: Path) -> Mesh:
    """Reads the collision mesh of a Counter-Strike map, in the game's units and axes."""
    parts = _parts(path)
    if not all(np.allclose(place, _TO_GLTF, atol=1e-5) for _, place, _ in parts):
        raise InputError(f"{path}: its nodes are not placed as in a collision export; export world_physics.vmdl_c")
    return _joined(path, [(np.eye(4), part) for _, _, part in parts])


def _blocks_sight(material: Record) -> bool:
    """Returns whether a glTF material is opaque, and is neither an editor's tool texture nor an effect."""
    name = material.get("name", "").lower()
    shader = material.get("extras", {}).get("vmat", {}).get("ShaderName")
    is_tool = name.startswith("materials/tools/") or "toolssolidblocklight" in name
    return material.get("alphaMode", "OPAQUE") == "OPAQUE" and not is_tool and shader != "csgo_effects.vfx"


def read_visual(path: Path) -> Mesh:
    """Reads the opaque parts of a Counter-Strike map's visual mesh, in the game's units and axes."""
    parts = _parts(path)
    with path.open("rb") as file:  # trimesh drops the materials' extras.
        materials = json.loads(file.read(int.from_bytes(file.read(20)[12:16], "little"))).get("materials", [])
    clear = {material.get("name") for material in materials if not _blocks_sight(material)}
    opaque = [
        (np.linalg.solve(_TO_GLTF, place), part)
        for node, place, part in parts
        if "toolssolidblocklight" not in node.lower()
        and not (hasattr(part.visual, "material") and part.visual.material.name in clear)
    ]
    return _joined(path, opaque)


def solid_path(root: Path, map_name: str) -> Path | None:
    """Returns the path of a map's plain mesh, or else of its collision mesh, or None if it has neither."""
    paths = layout.mesh_path(root, map_name), layout.mesh_path(root, f"{map_name}_world_collision_complete")
    return next((path for path in paths if path.exists()), None)


@functools.lru_cache(maxsize=1)
def solid(root: Path, map_name: str, scale: float) -> Mesh | None:
    """Returns the mesh from which depth and memory blocks are made, or None if the recordings have none."""
    path = solid_path(root, map_name)
    if path is None:
        return None
    return read_plain(path, scale) if path.stem == map_name else read_collision(path)


@functools.lru_cache(maxsize=1)
def opaque(root: Path, map_name: str, scale: float) -> Mesh | None:
    """Returns the mesh that blocks lines of sight: the visual one if there is one, or else the solid one."""
    path = layout.mesh_path(root, f"{map_name}_visual_complete")
    return read_visual(path) if path.exists() else solid(root, map_name, scale)


def require_floor(path: Path | None, mesh: Mesh, game: Game, feet: np.ndarray) -> None:
    """Raises an error unless the mesh has a floor under a good part of the players' `feet` [n, 3]."""
    eyes = feet + np.array([0, 0, game.eye_height])
    drop = mesh.cast(eyes, np.broadcast_to([0.0, 0.0, -1.0], eyes.shape))[0]
    if np.mean(np.abs(drop - game.eye_height) < game.body_height / 2) < _MIN_STANDING:
        raise InputError(
            f"{path}: no player stands on it; glTF exporters write metres with y up, so export it in the units of the "
            "tick tables with z up, and with its floor"
        )
