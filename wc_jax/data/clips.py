"""Clips, the records of a training set: a few seconds of one player's view, with everything known about them."""

import dataclasses

import flax.struct
from jaxtyping import Bool, Float, PyTree

from wc_jax.arrays import Array
from wc_jax.models.spec import ModelConfig
from wc_jax.world.controls import Controls, ObserverSignals
from wc_jax.world.frames import Frames, PlayerInfo
from wc_jax.world.players import PlayerState, TickInput
from wc_jax.world.table import History, PlayerTable

CLIP_FRAMES = 41
"""The number of latent frames in a clip."""

DEPTH_SCALE = 2
"""The number of depth cells along the side of a latent cell."""

# The kinds of context, which decide what counts as seen already when a memory block is chosen.
AFTER_FRAME_0 = 0  # Only frame 0, as in stage 2s.
AFTER_RECENT = 1  # Frame 0 and the recent frames.


@dataclasses.dataclass(frozen=True)
class MemorySearch:
    """The settings of the model that a training set's memory blocks are chosen for."""

    recent: int  # Recent latent frames in the context.
    patch: int  # Latent cells along the side of a token.
    block: int = 4  # Latent frames in a block.

    @classmethod
    def of(cls, model: ModelConfig) -> "MemorySearch":
        """Returns the settings that suit `model`."""
        return cls(model.sampling.recent, model.generator.patch, model.block)


class MemoryChoices(flax.struct.PyTreeNode):
    """The memory block that is chosen for each kind of context and each target block of a clip, [2, blocks].

    The first axis is indexed by `AFTER_FRAME_0` or `AFTER_RECENT`. An empty mask means that there is no memory block.
    """

    source: Array  # The clip that holds the memory block, counted in records from this one.
    start: Array  # The memory block's first latent frame in that clip.
    mask: Bool[Array, "2 blocks K h w"]  # The target's tokens that only the memory shows.


class Clip(flax.struct.PyTreeNode):
    """`CLIP_FRAMES` latent frames of one player's view."""

    info: PlayerInfo
    frames: Frames
    pairs: Array  # How many times another player is visible, summed over the video frames.
    stills: Float[Array, "F H W C"] = None  # Each last video frame encoded alone, for a window that starts there.
    depth: Float[Array, "F V rows columns"] = None
    choices: MemoryChoices | None = None

    def to_record(self) -> dict[str, PyTree]:
        """Returns the nested dicts that a training set stores. They have few arrays, as each takes time to decode."""
        assert self.choices is not None
        frames = self.frames
        controls = frames.controls
        players = frames.players
        optional = {name: x for name, x in {"stills": self.stills, "depth": self.depth}.items() if x is not None}
        return {
            "seat": vars(self.info),
            "frames": {
                "latents": frames.latents,
                "controls": {
                    "buttons": controls.buttons,
                    "turns": controls.turns,
                    "weapon": controls.weapon,
                    "signals": controls.signals.columns(),
                    "tans": controls.tan_half_fov,
                    "ticks": controls.state_input,
                },
                "cameras": frames.cameras,
                "players": {
                    "states": players.states.columns(),
                    "substeps": players.ticks.columns(),
                    "weapons": players.weapons,
                    "history": vars(players.history),
                },
                "visible": frames.visible,
            },
            "pairs": self.pairs,
            **optional,
            "choices": vars(self.choices),
        }

    @classmethod
    def from_record(cls, record: dict[str, PyTree]) -> "Clip":
        """Returns the clip that `to_record` has stored in `record`."""
        frames = record["frames"]
        own = frames["controls"]
        everyone = frames["players"]
        signals = ObserverSignals.from_columns(own["signals"])
        controls = Controls(own["buttons"], own["turns"], own["weapon"], signals, own["tans"], own["ticks"])
        players = PlayerTable(
            PlayerState.from_columns(everyone["states"]),
            TickInput.from_columns(everyone["substeps"]),
            everyone["weapons"],
            History(**everyone["history"]),
        )
        return cls(
            PlayerInfo(**record["seat"]),
            Frames(frames["latents"], controls, frames["cameras"], players, frames["visible"]),
            record["pairs"],
            frames["latents"] if controls.weapon.shape[1] == 1 else record.get("stills"),  # They would be equal.
            record.get("depth"),
            MemoryChoices(**record["choices"]),
        )
