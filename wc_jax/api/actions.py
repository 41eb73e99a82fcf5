"""Live input: what a player does during a block, and its encoding as the inputs of clients."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Array
from wc_jax.client.block import PlayerInputs
from wc_jax.client.replay import Replay
from wc_jax.client.world import BlockInputs
from wc_jax.errors import InputError
from wc_jax.game import TURN_UNIT, Game
from wc_jax.world.controls import Controls, encode_turn
from wc_jax.world.frames import stack, take
from wc_jax.world.players import TickInput
from wc_jax.world.table import PlayerTable, absent


@dataclasses.dataclass(frozen=True)
class Action:
    """What a player does during one block, or during one video frame if it is in a list of them.

    Attributes:
        buttons: The names of the buttons that are held, from `model.game.buttons`.
        yaw: The degrees that the player turns to the left in that time.
        pitch: The degrees that it turns downwards.
        weapon: The weapon in its hands, from `model.game.weapons`. By default it is the one that it started with.
    """

    buttons: Sequence[str] = ()
    _: dataclasses.KW_ONLY
    yaw: float = 0.0
    pitch: float = 0.0
    weapon: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.buttons, Iterator):  # It could be read only once.
            object.__setattr__(self, "buttons", tuple(self.buttons))
        if isinstance(self.buttons, str | Mapping) or not isinstance(self.buttons, Iterable):
            example = self.buttons if isinstance(self.buttons, str) else "forward"
            raise InputError(f"buttons: {self.buttons!r:.60} is not a list of names; write buttons=[{example!r}]")


BlockAction = Action | Sequence[Action]
"""One action for a whole block, or one for each of its video frames."""


def weapon_id(game: Game, name: str) -> int:
    """Returns the index of a weapon, or raises an error that lists them."""
    if name not in game.weapons:
        raise InputError(f"weapon: {game.name} has no {name!r}; choose from {', '.join(game.weapons)}")
    return game.weapons.index(name)


def _require_possible(game: Game, action: Action, frames: int) -> None:
    """Raises an error that says what is allowed, unless the model can do `action` in that many video frames."""
    for name in action.buttons:
        if name not in game.buttons + game.other_buttons:
            raise InputError(f"buttons: {game.name} has no {name!r}; choose from {', '.join(game.buttons)}")
    for name, limit in ("yaw", game.max_yaw_per_frame), ("pitch", game.max_pitch_per_frame):
        turn = getattr(action, name)
        if not (isinstance(turn, numbers.Real) or getattr(turn, "shape", None) == ()):
            raise InputError(f"{name}: {turn!r:.60} is not a number; give the turn in degrees")
        if not abs(turn) <= frames * limit:
            span = "a video frame" if frames == 1 else "a block"
            allowed = f"keep it between {-frames * limit:g} and {frames * limit:g}" if limit else "leave it at 0"
            raise InputError(f"{name}: a player of {game.name} cannot turn {turn:g} degrees in {span}; {allowed}")


def by_video_frame(game: Game, action: BlockAction, frames: int) -> list[Action]:
    """Checks a player's `action`, and returns one for each of the block's `frames` video frames."""
    if isinstance(action, Action):
        _require_possible(game, action, frames)
        part = dataclasses.replace(action, yaw=action.yaw / frames, pitch=action.pitch / frames)
        return [part] * frames
    is_list = isinstance(action, Sequence) and all(isinstance(part, Action) for part in action)
    if not is_list or len(action) != frames:
        given = f"a list of {len(action)}" if is_list else f"{action!r:.60}"
        raise InputError(
            f"actions: a player has {given}; give it an Action, or a list of {frames} of them, one for each video frame"
        )
    for part in action:
        _require_possible(game, part, 1)
    return list(action)


def _encode_arrays(
    game: Game, held: Array, degrees: Array, weapons: Array, usual: Controls, video_per_latent: int, yaw_gain: float
) -> tuple[Controls, TickInput]:
    """Returns `encode` of NumPy's or JAX's arrays, which have a row for each video frame.

    `held` has a column for each of `Game.state_model_buttons`, and `degrees` has pitch and yaw.
    """
    frames = len(held) // video_per_latent

    def by_latent_frame(rows: Array) -> Array:
        return rows.reshape(frames, -1, *rows.shape[1:])

    def ticks(buttons: Array) -> TickInput:
        rows = buttons, degrees / game.substeps / TURN_UNIT, np.ones(len(held), bool)
        return TickInput(*(by_latent_frame(x.repeat(game.substeps, 0)) for x in rows))

    held = held.astype(np.float32)
    buttons = held[:, [game.state_model_buttons.index(name) for name in game.buttons]]
    controls = jax.tree.map(lambda x: x[None].repeat(frames, 0), usual).replace(
        buttons=by_latent_frame(buttons),
        turns=by_latent_frame(encode_turn(degrees * np.array([1, yaw_gain]))),
        weapon=by_latent_frame(weapons),
        state_input=ticks(held).columns(),
    )
    return controls, ticks(buttons)


def encode(
    game: Game, actions: Sequence[Action], usual: Controls, video_per_latent: int, *, yaw_gain: float = 1.0
) -> tuple[Controls, TickInput]:
    """Returns the controls and the ticks of one player's `actions`, of which there is one for each video frame.

    The signals and the field of view are those of `usual`, a single latent frame. So is the weapon, by default. Only
    the generator's code for a turn has the `yaw_gain`.
    """
    held = np.array([[name in action.buttons for name in game.state_model_buttons] for action in actions])
    degrees = np.array([(action.pitch, action.yaw) for action in actions], np.float32)
    weapons = np.array([usual.weapon[-1] if a.weapon is None else weapon_id(game, a.weapon) for a in actions], np.int32)
    return _encode_arrays(game, held, degrees, weapons, usual, video_per_latent, yaw_gain)


class ActionEncoder:
    """Turns actions into the inputs of the clients that start at frame 0 of `start`. All other players are absent."""

    def __init__(self, game: Game, start: Replay, *, yaw_gain: float = 1.0) -> None:
        self._yaw_gain = yaw_gain
        self._game = game
        self._clock = start.clock
        block = start.clock.block
        self._usual = [take(start.inputs.controls, (client, 0)) for client in range(len(start.first_latents))]
        standing = start.at(slice(1))
        self._own = take(standing.own, np.s_[:, np.zeros(block, int)])  # The closed loop fills in states and paths.
        self._bystanders = absent(game, take(standing.bystanders, np.zeros(block, int)))

    def __call__(self, actions: Sequence[BlockAction]) -> BlockInputs:
        """Returns the inputs of a block, given one action for each client."""
        count = len(self._usual)
        if not isinstance(actions, Sequence) or len(actions) != count:
            raise InputError(f"actions: the session has {count} player(s); pass a list with an action for each")
        game = self._game
        clock = self._clock
        pairs = zip(actions, self._usual, strict=True)
        by_frame = ((by_video_frame(game, action, clock.block_frames), usual) for action, usual in pairs)
        return self._inputs(
            *stack(encode(game, *player, clock.video_per_latent, yaw_gain=self._yaw_gain) for player in by_frame)
        )

    def of_arrays(self, buttons: jax.Array, turn: jax.Array, usual: Controls) -> BlockInputs:
        """Returns the inputs of a block from `buttons` [N, buttons] and its yaw and pitch [N, 2], which are clipped.

        `usual` [N] is as in `encode`, so that one encoder serves worlds whose players hold other weapons.
        """
        game = self._game
        frames = self._clock.block_frames
        limits = np.array([game.max_pitch_per_frame, game.max_yaw_per_frame])
        columns = np.array(game.buttons)[:, None] == np.array(game.state_model_buttons)

        def player(buttons: jax.Array, turn: jax.Array, usual: Controls) -> tuple[Controls, TickInput]:
            held = (buttons[:, None] & columns).any(0)
            degrees = jnp.clip(turn[::-1] / frames, -limits, limits)
            held, degrees, weapons = (x[None].repeat(frames, 0) for x in (held, degrees, usual.weapon[-1]))
            return _encode_arrays(game, held, degrees, weapons, usual, self._clock.video_per_latent, self._yaw_gain)

        return self._inputs(*jax.vmap(player)(buttons, turn, usual))

    def _inputs(self, controls: Controls, ticks: TickInput) -> BlockInputs:
        own: PlayerTable = self._own.replace(ticks=ticks, weapons=controls.weapon[..., -1])
        unseen = np.zeros((len(self._usual), self._clock.block, self._game.players), bool)
        return BlockInputs(PlayerInputs(controls, unseen), own, self._bystanders)
