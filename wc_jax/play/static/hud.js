// What lies over a player's view in a fight: the crosshair, health, the score, who has hit whom, and a round's result.

import { element } from "./view.js";

const NOTE_MS = 3000;
const FLASH = { duration: 350, easing: "ease-out" };
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

export class Hud {
  dead = false;
  #last = null; // The fight as it last stood.
  #notes = new Map(); // The time until which each is shown.

  constructor(figure, world, slot) {
    Object.assign(this, { world, slot, layer: element("div", figure, { className: "hud" }) });
    for (const name of ["wound", "crosshair", "health", "score", "notes", "banner"]) this[name] = element("div", this.layer, { className: name });
    this.bar = element("meter", this.health, { max: world.combat.health, low: world.combat.health / 3, optimum: world.combat.health, ariaLabel: "Health" });
    this.points = element("span", this.health);
  }

  #name(slot, you = "You") {
    return slot === this.slot ? you : `Seat ${slot}`;
  }

  #note(text) {
    this.#notes.set(text, performance.now() + NOTE_MS);
  }

  #result(scores) {
    const best = Math.max(...scores.values()), winners = [...scores.keys()].filter((slot) => scores.get(slot) === best);
    return winners.length > 1 ? "The round is a draw" : `${this.#name(winners[0])} won the round`;
  }

  #update(fight) {
    const last = this.#last ?? fight;
    this.#last = fight;
    fight.wounds.forEach((count, shooter) => count > last.wounds[shooter] && this.#note(`Seat ${shooter} hit you`));
    if (fight.health < last.health) this.wound.animate([{ opacity: 1 }, { opacity: 0 }], FLASH);
    fight.kills.forEach((victims, killer) =>
      victims.forEach((count, victim) => count > last.kills[killer][victim] && this.#note(`${this.#name(killer)} killed ${this.#name(victim, "you").toLowerCase()}`)),
    );
    this.dead = this.layer.classList.toggle("dead", fight.health === 0);
    this.bar.value = this.points.textContent = fight.health;

    const scores = new Map(this.world.seats.map(({ slot }) => [slot, sum(fight.kills[slot])])), seconds = Math.max(Math.ceil(fight.seconds), 0);
    this.score.replaceChildren();
    element("b", this.score, { textContent: `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}` });
    for (const [slot, kills] of scores) element("span", this.score, { textContent: `${this.#name(slot)}: ${kills}` }).style.background = this.world.colours[slot];
    this.banner.textContent = !seconds ? `${this.#result(scores)}. The next begins soon.` : this.dead ? "You are dead, and will be back in a moment." : "";
  }

  show(frame) {
    if (frame.fight) this.#update(frame.fight);
    if (frame.hit >= 0) {
      this.#note(`You hit seat ${frame.hit}`);
      this.crosshair.animate([{ color: "red", rotate: "45deg" }, { color: "red", rotate: "45deg" }], 120);
    }
    for (const [text, until] of this.#notes) if (until < performance.now()) this.#notes.delete(text);
    this.notes.textContent = [...this.#notes.keys()].join("\n");
  }
}
