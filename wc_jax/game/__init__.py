"""The `Game` value: everything that differs between one game and another."""

import dataclasses
import math
from typing import Literal

from wc_jax.game import combat as fights
from wc_jax.game import movement as rules

FIELD_BUTTONS = 9
"""Channels of the player state field that show held buttons."""

TURN_UNIT = 5.0
"""Degrees in one unit of a tick's turn, as the networks take it."""

MAX_PLAYERS = 64
"""The most player slots that a round may have."""

MAX_CLIENTS = 16
"""The most players in a session who may run a client."""

_WALK_KEYS = ("forward", "back", "move_left", "move_right")
_USUAL_WIDTH = 32.0  # Of a body. The networks' outputs and several margins are made for it.
_LENGTHS = "scale", "eye_height", "body_height", "crouch_height", "body_width", "far"
_NOT_LEARNT = (
    *("movement", "combat", "held_out", "unassigned_teams", "ignored_buttons", "ticks_after_round"),
    *("max_yaw_per_frame", "max_pitch_per_frame", "respawns"),
)
_MAY_BE_ZERO = ("ticks_after_round", "max_yaw_per_frame", "max_pitch_per_frame")


@dataclasses.dataclass(frozen=True)
class Map:
    """One of a game's maps."""

    name: str
    centre: tuple[float, float, float] = (0.0, 0.0, 0.0)  # Where map-anchored rays are measured from.


@dataclasses.dataclass(frozen=True)
class Team:
    """One of a game's teams."""

    id: int  # As in the tick table's `team_num`.
    suit: Literal["green", "red"] | None = None  # The colour by which evaluation can find its players, if any.
    weapon: str | None = None  # What its players hold at the start. By default it is the first of `Game.weapons`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Game:
    """A game's players, clock, camera, body sizes and controls, and how its recordings are read."""

    name: str
    players: int  # Slots in a round.
    teams: tuple[Team, ...]
    unassigned_teams: tuple[int, ...] = ()  # Other values that a tick table's `team_num` may have.
    maps: tuple[Map, ...]

    tick_rate: float  # Rows of a tick table in a second.
    ticks_per_source_frame: int = 1  # A source frame is a frame of the recorded video.
    frame_stride: int = 1  # Source frames in one of the model's video frames.

    tan_h: float  # Tangents of half the field of view.
    tan_v: float
    field_tan_v: float = 0.0  # The released weights project players with a slightly different value; else `tan_v`.
    eye_height: float
    body_height: float
    crouch_height: float = 0.0  # By default `body_height`.
    body_width: float
    scale: float = 1.0  # The u in one unit of the recordings' own positions, depths and meshes.
    far: float  # Depths are scaled by this distance, and clipped to it.
    movement: rules.Thrust | rules.Gaits | None = None  # Only the closed loop needs it.
    combat: fights.Hitscan | None = None  # With it, players in the closed loop can hurt each other.

    buttons: tuple[str, ...]  # What the generator is given, in order.
    walk_buttons: tuple[str, ...] = ()  # Forward, back, left and right. By default the first four buttons.
    field_buttons: tuple[str, ...] = ()  # Those that show on other players. By default the first nine.
    other_buttons: tuple[str, ...] = ()  # Given to the state model only.
    ignored_buttons: tuple[str, ...] = ()  # Any name in a tick table that is not listed somewhere is an error.
    crouch_button: str | None = None
    recalled_jump: str | None = None  # A jump button that the recordings sometimes miss.
    pitch_limit: float = 89.0
    max_yaw_per_frame: float = 20.0  # Degrees. Live input may turn no faster, because the model has not learnt to.
    max_pitch_per_frame: float = 20.0  # It is 0 if players never look up or down.

    weapons: tuple[str, ...] = ("<none>", "<unk>")
    weapon_aliases: tuple[tuple[str, str], ...] = ()
    zooms: tuple[tuple[str, float, float], ...] = ()  # A weapon, and its field of view at zoom levels 1 and 2.
    zoom_button: str | None = None

    respawns: bool = False  # Whether the dead come back during a round. A player's view is then cut into lives.
    screen_effects: bool = False  # Whether a HUD, flashes or scopes can hide the map, and must be found in the video.
    ticks_after_round: int = 0  # How far a survivor's recording runs past the round's end.
    held_out: tuple[int, ...] = ()  # Matches. By default 1, 9, 17, ..., so that more recordings move no match.

    def __post_init__(self) -> None:
        defaults = {"field_tan_v": self.tan_v, "crouch_height": self.body_height}
        buttons = {"walk_buttons": self.buttons[:4], "field_buttons": self.buttons[:FIELD_BUTTONS]}
        for key, value in (defaults | buttons).items():
            object.__setattr__(self, key, getattr(self, key) or value)
        for key, value in vars(self).items():
            if type(value) in (int, float) and (value < 0 or (value == 0 and key not in _MAY_BE_ZERO)):
                raise ValueError(f"{key} must be positive, not {value}")
        named = {*self.walk_buttons, *self.field_buttons, self.crouch_button, self.recalled_jump, self.zoom_button}
        named |= {self.combat.button} if self.combat else set()
        if unknown := named - {None, *self.buttons}:
            raise ValueError(f"buttons must list {', '.join(sorted(map(str, unknown)))}")
        if unknown := {team.weapon for team in self.teams} - {None, *self.weapons}:
            raise ValueError(f"weapons must list {', '.join(sorted(map(str, unknown)))}")
        if len(self.field_buttons) > FIELD_BUTTONS or len(self.walk_buttons) != len(_WALK_KEYS):
            raise ValueError(f"walk_buttons must name four buttons, and field_buttons at most {FIELD_BUTTONS}")
        if not (self.teams and self.maps and self.players <= MAX_PLAYERS):
            raise ValueError(f"a game needs a team, a map and at most {MAX_PLAYERS} players")

    def in_usual_units(self) -> "Game":
        """Returns the game with its lengths scaled so that a body is 32 u wide, unless it is roughly that already."""
        if _USUAL_WIDTH / 4 <= self.body_width <= _USUAL_WIDTH * 4:
            return self
        factor = _USUAL_WIDTH / self.body_width
        lengths: dict = {key: factor * getattr(self, key) for key in _LENGTHS}
        maps = tuple(Map(m.name, (factor * m.centre[0], factor * m.centre[1], factor * m.centre[2])) for m in self.maps)
        return dataclasses.replace(self, **lengths, maps=maps, movement=self.movement and self.movement.scaled(factor))

    def as_learnt(self) -> dict:
        """Returns the values on which trained weights depend, for comparison with another game's."""
        values = {key: value for key, value in dataclasses.asdict(self).items() if key not in _NOT_LEARNT}
        return values | {"teams": [team.id for team in self.teams]}

    def is_held_out(self, match: int) -> bool:
        """Returns whether a match is kept out of training."""
        return match in self.held_out if self.held_out else match % 8 == 1

    @property
    def tan_half_fov(self) -> tuple[float, float]:
        """The tangents of half the horizontal and half the vertical field of view."""
        return self.tan_h, self.tan_v

    @property
    def state_model_buttons(self) -> tuple[str, ...]:
        """The buttons that the state model reads, in its order."""
        return tuple(sorted(self.buttons + self.other_buttons))

    @property
    def substeps(self) -> int:
        """The number of ticks in a video frame, Q."""
        return self.ticks_per_source_frame * self.frame_stride

    @property
    def source_rate(self) -> float:
        """The number of source frames in a second."""
        return self.tick_rate / self.ticks_per_source_frame

    @property
    def fps(self) -> float:
        """The number of the model's video frames in a second."""
        return self.tick_rate / self.substeps

    @property
    def speed_limit(self) -> float:
        """A speed in u/s that nobody reaches: twice the movement rule's top speed, to leave room for being pushed."""
        return 2 * self.movement.top_speed(self.tick_rate) if self.movement else 32 * self.body_width


# A tick is two of the engine's tics, so the table has one row for each frame. Doom's pixels are not square.
DOOM = Game(
    name="doom",
    players=4,
    teams=(Team(2, "green"), Team(3, "red")),
    maps=(Map("arena", (0.0, 0.0, 41.0)),),
    tick_rate=17.5,
    tan_h=1.0,
    tan_v=0.625,
    eye_height=41.0,
    body_height=56.0,
    body_width=32.0,
    far=1024.0,
    movement=rules.DOOM,
    buttons=_WALK_KEYS,
    max_yaw_per_frame=10.0,
    max_pitch_per_frame=0.0,
)

# The two weapons differ only in their look, by which a player's own view shows its team.
DEATHMATCH = dataclasses.replace(
    DOOM,
    name="doom-deathmatch",
    teams=(Team(2, "green", "steel"), Team(3, "red", "brass")),
    buttons=(*_WALK_KEYS, "attack"),
    field_buttons=(*_WALK_KEYS, "attack"),
    weapons=(*DOOM.weapons, "steel", "brass"),
    combat=fights.DOOM,
    respawns=True,
)

_MOVES = (*_WALK_KEYS, "jump", "duck", "speed", "attack")
_WEAPONS = """
    <none> <unk> ak47 aug awp bayonet bizon c4 cz75a deagle decoy elite famas fiveseven flashbang g3sg1 galilar glock
    hegrenade hkp2000 incgrenade inferno knife knife_butterfly knife_karambit knife_m9_bayonet knife_stiletto m249 m4a1
    m4a1_silencer mac10 mag7 molotov mp5sd mp7 mp9 negev nova p250 p90 planted_c4 revolver sawedoff scar20 sg556
    smokegrenade ssg08 taser tec9 ump45 usp_silencer xm1014
"""
_HELD_OUT = """
    2392598 2392606 2392613 2392692 2392701 2392704 2392714 2392730 2392754 2392763 2392774 2392795 2392796 2392797
    2392802 2392809 2392812 2392825 2392928 2392953 2392968 2392983 2393033 2393077 2393087 2393125 2393157 2393159
    2393180 2393218 2393223 2393226 2393233 2393242 2393247 2393262 2393268 2393337 2393399 2393400
"""

COUNTER_STRIKE = Game(
    name="counter-strike-2",
    players=10,
    teams=(Team(2), Team(3)),
    unassigned_teams=(0, 1),
    maps=(Map("de_ancient"), Map("de_dust2"), Map("de_mirage"), Map("de_nuke")),
    tick_rate=64.0,
    ticks_per_source_frame=2,
    frame_stride=2,
    tan_h=math.tan(math.radians(53.13)),
    tan_v=math.tan(math.radians(53.13)) * 9 / 16,
    field_tan_v=math.tan(math.radians(36.87)),
    eye_height=64.0,
    body_height=72.0,
    crouch_height=54.0,
    body_width=32.0,
    far=4096.0,
    movement=rules.COUNTER_STRIKE,
    buttons=(*_MOVES, "attack2", "reload", "look_at_weapon"),
    field_buttons=(*_MOVES, "reload"),
    other_buttons=("score", "use"),
    ignored_buttons=("turn_left", "turn_right"),
    crouch_button="duck",
    recalled_jump="jump",
    weapons=tuple(_WEAPONS.split()),
    weapon_aliases=(
        ("c4explosive", "c4"),
        ("highexplosivegrenade", "hegrenade"),
        ("m9bayonet", "knife_m9_bayonet"),
        ("shadowdaggers", "knife"),
    ),
    zooms=(
        ("awp", 40.0, 10.0),
        ("ssg08", 40.0, 15.0),
        ("g3sg1", 40.0, 15.0),
        ("scar20", 40.0, 15.0),
        ("aug", 55.0, 55.0),
        ("sg556", 55.0, 55.0),
    ),
    zoom_button="attack2",
    screen_effects=True,
    ticks_after_round=32,
    held_out=tuple(map(int, _HELD_OUT.split())),
)
