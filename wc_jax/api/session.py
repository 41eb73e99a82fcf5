"""A session: several players' clients in one world, advanced a block at a time."""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from wc_jax.api.actions import ActionEncoder, BlockAction
from wc_jax.arrays import Array, Params
from wc_jax.client.client import Client, ClientState
from wc_jax.client.decoding import Decoder
from wc_jax.client.mesh_driver import MeshDriver
from wc_jax.client.replay import Replay
from wc_jax.client.world import BlockInputs, BlockOutput, Retrieved
from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.parallel import devices, hosts
from wc_jax.weights import tensors
from wc_jax.weights.bundle import Bundle
from wc_jax.world.bank import NOTHING
from wc_jax.world.frames import Tree, take
from wc_jax.world.players import PlayerState
from wc_jax.world.table import video_states


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Step:
    """One block of T video frames and F latent frames, for N clients. All arrays are NumPy's.

    Attributes:
        frames: What each client's player sees, uint8 [N, T, height, width, 3].
        latents: The same as latents, [N, F, H, W, C].
        states: Where each of the P players is, [T, P], as published.
        slots: Which of those players each client is, [N].
        memory: Which block each client retrieved from the scene state, as `owner` and `block`, both [N].
        restarts: How many blocks each client has dropped so far because they were not finite, [N].
        field: The player state field that each client drew, [N, F, h, w, channels]. `wc_jax.world.field.CHANNELS` names
            the channels. Only `Session.step` gives it.
        depth: The depth that each client predicted, [N, T, rows, columns]. Only `Session.step` gives it.
        health: Each client's player's health during the block, [N]. It is 0 while that is dead. Like the next two, it
            is None unless the game has a combat rule.
        hits: The slot of the player whom each client hit in each video frame, or -1, [N, T]. The victim loses its
            health in the next block.
        deaths: How often each client's player has been killed by each of the P players in this round, [N, P].
    """

    frames: np.ndarray
    latents: np.ndarray
    states: PlayerState
    slots: np.ndarray
    memory: Retrieved
    restarts: np.ndarray
    field: np.ndarray | None = None
    depth: np.ndarray | None = None
    health: np.ndarray | None = None
    hits: np.ndarray | None = None
    deaths: np.ndarray | None = None

    @property
    def poses(self) -> np.ndarray:
        """Each client's own x, y, z, yaw and pitch in each video frame, [N, T, 5]."""
        return self.states.pose().swapaxes(0, 1)[self.slots]

    @classmethod
    def at_frame_0(cls, start: Replay, frames: Array) -> "Step":
        """Returns the step that clients are given and do not generate, whose decoded pictures are `frames`."""
        nothing = np.full(len(start.first_latents), NOTHING)
        return cls(
            frames=np.asarray(frames),
            latents=start.first_latents,
            states=start.players.states[:1],
            slots=np.asarray(start.infos.slot),
            memory=Retrieved(nothing, nothing),
            restarts=np.zeros_like(nothing),
        )

    def followed_by(self, game: Game, output: BlockOutput, frames: Array) -> "Step":
        """Returns a later step of the same clients, from a block on the host and its decoded pictures."""
        return Step(
            frames=np.asarray(frames),
            latents=np.asarray(output.latents),
            states=video_states(game, take(output.players, 0)),
            slots=self.slots,
            memory=output.retrieved,
            restarts=np.asarray(output.restarts),
            **(output.outcome._asdict() if output.outcome else {}),
        )

    def __repr__(self) -> str:
        return f"Step(frames=uint8{list(self.frames.shape)}, memory={self.memory}, ...)"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """All that a session carries from one block to the next. It stays on the devices."""

    blocks: int  # That were generated before it.
    client: Client
    params: Params  # The generator's.
    state: ClientState
    decoder_states: list
    encoder: ActionEncoder
    latest: Step


def _copy(state: Tree) -> Tree:
    """Returns a state in buffers of its own, because a step reuses those that it is given."""
    return jax.device_put(state, jax.tree.map(lambda x: x.sharding, state), may_alias=False)


class Session:
    """Several players in one world, each with a client that generates its view. `WorldModel.session` makes one.

    The clients are spread over the devices. On several hosts, every host must make the same calls.

    Attributes:
        first: The step of frame 0, which has one video frame.
        latest: The last step that `step` has returned, or else `first`.
        blocks: How many blocks have been generated.
    """

    def __init__(self, driver: MeshDriver, decoder: Decoder, model: Bundle, start: Replay, *, seed: int) -> None:
        self.client = driver.client
        self.blocks = 0
        self._driver = driver
        self._decoder = decoder
        self._params = model.params
        self._replay = start
        self._busy = threading.Lock()
        self._is_whole = True
        self._encoder = ActionEncoder(self.client.spec.game, start, yaw_gain=model.yaw_gain)
        self._state = driver.start(start.infos, start.first_latents, start.at(slice(1)), seed=seed)
        self.first = self.latest = Step.at_frame_0(start, decoder.fetch(decoder.dispatch(start.first_latents)))

    @property
    def players(self) -> int:
        """The number of clients."""
        return len(self.first.slots)

    @property
    def teams(self) -> np.ndarray:
        """The team of each client's player."""
        return self._replay.teams[self.first.slots]

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        """Lets one thread at a time use the state, and only if no step has been cut short."""
        devices.require_no_fork()
        with self._busy:
            if not self._is_whole:
                raise InputError("session: its last step was interrupted; restore a snapshot, or start another")
            yield

    def step(self, actions: Sequence[BlockAction]) -> Step:
        """Generates the next block of every player's view.

        Args:
            actions: For each player, an `Action` that holds through the block, or a list with one for each video frame.

        Raises:
            InputError: If an action is not possible. The session is then unchanged.
        """
        if not self.client.predicts_states:
            raise InputError("actions: this session is given recorded states; make one that predicts them")
        inputs = self._encoder(actions)
        with self._in_turn():
            if not self.blocks:
                self._driver.compile_ahead(self._state, inputs)
            self._is_whole = False  # The step reuses the state's buffers.
            output, frames = self._dispatch(inputs)
            field, depth = hosts.gather(self._driver.inspect(self._state))
            self.latest = dataclasses.replace(self._fetch(output, frames), field=field, depth=depth)
            self._is_whole = True
            return self.latest

    def play_back(self, blocks: int | None = None) -> Iterator[Step]:
        """Yields frame 0 and then each block of the recorded round that the session was made from.

        The devices are kept a block ahead, so that they generate and decode while the caller works.
        """
        if self.blocks or not self._replay.blocks:
            raise InputError("play_back: needs a new session of a recorded round; make one with `model.replay`")
        yield self.first
        dispatched = map(self._dispatch, self._replay.by_block(blocks))
        for pending, _ in itertools.pairwise(itertools.chain(dispatched, [None])):
            assert pending is not None
            yield self._fetch(*pending)

    def snapshot(self) -> Snapshot:
        """Returns the session's present state, to which `restore` can go back any number of times."""
        with self._in_turn():
            state, decoder_states = _copy((self._state, self._decoder.states))
            return Snapshot(self.blocks, self.client, self._params, state, decoder_states, self._encoder, self.latest)

    def restore(self, snapshot: Snapshot) -> None:
        """Goes back to a snapshot. The same actions then give the same steps, bit for bit."""
        if not isinstance(snapshot, Snapshot):
            raise InputError(f"snapshot: is {snapshot!r:.60}; pass what `snapshot()` has returned")
        is_alike = snapshot.client == self.client and (
            snapshot.params is self._params or tensors.digest(snapshot.params) == tensors.digest(self._params)
        )
        if not is_alike:
            raise InputError("snapshot: is of another model or number of players; restore it in a session like its own")
        with self._busy:
            self.blocks = snapshot.blocks
            self.latest = snapshot.latest
            self._state, self._decoder.states = _copy((snapshot.state, snapshot.decoder_states))
            self._encoder = snapshot.encoder
            self._is_whole = True

    def _dispatch(self, inputs: BlockInputs) -> tuple[BlockOutput, list[jax.Array]]:
        """Has the devices generate and decode a block, without waiting for them."""
        self._state, output = self._driver.step(self._state, inputs, self.blocks)
        self.blocks += 1
        return output, self._decoder.dispatch(output.latents)

    def _fetch(self, output: BlockOutput, frames: list[jax.Array]) -> Step:
        output = hosts.gather(output) if self._driver.mesh.is_multi_process else jax.device_get(output)
        return self.first.followed_by(self.client.spec.game, output, self._decoder.fetch(frames))
