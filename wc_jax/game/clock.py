"""How video frames, latent frames and blocks divide time."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Clock:
    """The rates of a game, an autoencoder and a generator. Latent frame 0 is video frame 0 alone, and is in no block.

    Attributes:
        fps: The game's video frames in a second.
        video_per_latent: The video frames in a latent frame, V, which is the autoencoder's temporal stride.
        block: The latent frames in a block, K, which a client generates together.
    """

    fps: float
    video_per_latent: int
    block: int

    @property
    def block_frames(self) -> int:
        """The number of video frames in a block."""
        return self.block * self.video_per_latent

    @property
    def block_seconds(self) -> float:
        """The game time that one block covers."""
        return self.block_frames / self.fps

    def blocks(self, seconds: float) -> int:
        """Returns the fewest blocks that last at least `seconds`."""
        return math.ceil(round(seconds / self.block_seconds, 6))

    def video_frames(self, latent_frames: int) -> int:
        """Returns the number of video frames in that many latent frames, the first of which is frame 0."""
        return self.video_per_latent * (latent_frames - 1) + 1
