"""The rules of a deathmatch, and the lumps that teach them to the engine.

A player shoots once in every frame in which it holds attack, straight ahead. Nothing is random and nothing cools down,
so all that a fight adds to the picture follows from the controls and from who is alive.
"""

from pathlib import Path

import numpy as np

from data_pipeline.doom import sprites, wads
from wc_jax.game import DEATHMATCH, Team
from wc_jax.game.combat import DOOM, NOBODY

RULE = DOOM

_ROUNDS = 1_000_000  # More than a match can use. Their count tells whether the engine has fired.

_COMMON = f"""
actor Rounds : Ammo {{ Inventory.MaxAmount {_ROUNDS} }}
actor NoPuff {{ +NOBLOCKMAP +NOGRAVITY +NODAMAGETHRUST +PAINLESS States {{ Spawn: TNT1 A 1
    Stop }} }}
"""

# A frame is two tics. The recorder presses attack in the second, which is the one that is drawn.
_TEAM = """
actor {weapon}Puff : NoPuff {{ DamageType "{weapon}" }}
actor {weapon} : Weapon {{
    Weapon.AmmoType "Rounds"
    Weapon.AmmoUse 1
    Weapon.Kickback 0
    +WEAPON.DONTBOB +WEAPON.NOAUTOAIM +WEAPON.NOALERT
    States {{
    Select:
        {held} A 0 A_Raise
        Loop
    Deselect:
        TNT1 A -1
        Stop
    Ready:
        {held} A 1 Bright A_WeaponReady(WRF_NOBOB | WRF_NOSWITCH)
        Loop
    Fire:
        {held} B 1 Bright A_FireBullets(0, 0, 1, {damage}, "{weapon}Puff", FBF_USEAMMO | FBF_NORANDOM | FBF_NOFLASH)
        Goto Ready
    }}
}}
actor {player} : DoomPlayer {{
    Health {health}
    Player.DisplayName "{player}"
    Player.StartItem "{weapon}"
    Player.StartItem "Rounds", {rounds}
    DamageFactor "{weapon}", 0
    +NOBLOOD +NOPAIN +NOSKIN
    States {{
    Missile:
    Melee:
        {firing} E 2
        Goto Spawn
    Death:
    XDeath:
        {falling} {fall[0]} 0 A_Stop
        {falling} {fall[0]} 0 A_NoBlocking
        {falling} {fall} 2
        {falling} {corpse} -1
        Stop
    }}
}}
"""


def player_class(team: Team) -> str:
    """Returns the engine's name for the players of a team."""
    return f"{team.suit}Player"


def lumps(freedoom: Path) -> dict[str, bytes]:
    """Returns the lumps that define each team's players and weapon, in ZDoom's DECORATE, and their sprites."""
    teams = [
        _TEAM.format(
            player=player_class(team),
            weapon=team.weapon,
            held=sprites.WEAPON_SPRITES[str(team.weapon)],
            firing=sprites.FIRING_SPRITE,
            falling=sprites.FALLING_SPRITE,
            fall=sprites.FALL[:-1],
            corpse=sprites.FALL[-1],
            health=RULE.health,
            damage=RULE.damage,
            rounds=_ROUNDS,
        )
        for team in DEATHMATCH.teams
    ]
    classes = ", ".join(f'"{player_class(team)}"' for team in DEATHMATCH.teams)
    return {
        "DECORATE": "".join([_COMMON, *teams]).encode(),
        "MAPINFO": f"gameinfo {{ playerclasses = {classes} }}".encode(),
        "S_START": b"",
        **{name: picture.encode() for name, picture in sprites.draw(wads.read(freedoom))},
        "S_END": b"",
    }


def line_of_fire(poses: np.ndarray, shooter: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns how far each player is along a shooter's aim [P], and how far beside it [P]. `poses` is [P, 4]."""
    offsets = poses[:, :2] - poses[shooter, :2]
    turned = (offsets[:, 0] + 1j * offsets[:, 1]) * np.exp(-1j * np.radians(poses[shooter, 3]))
    return turned.real, np.abs(turned.imag)


def victims(poses: np.ndarray, teams: np.ndarray, landed: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """Returns whom each player has hit in a frame [P], or `NOBODY`.

    The engine says only whose shots have `landed` [P], and how much health each player has `lost` [P]. Where that
    leaves a choice, the shots that pass nearest to a victim are assigned first.
    """
    pairs = []
    for shooter in np.flatnonzero(landed).tolist():
        ahead, beside = line_of_fire(poses, shooter)
        gaps = np.hypot(beside, np.minimum(ahead, 0))
        pairs += [(gaps[other], shooter, other) for other in np.flatnonzero(teams != teams[shooter])]
    wounds = lost // RULE.damage
    found = np.full(len(poses), NOBODY)
    for _, shooter, other in sorted(pairs):
        if found[shooter] == NOBODY and wounds[other] > 0:
            found[shooter] = other
            wounds[other] -= 1
    if wounds.any() or (found[landed] == NOBODY).any():
        raise RuntimeError("the engines disagree on who was hit")
    return found
