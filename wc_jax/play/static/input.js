// A person's hands: keyboard, mouse, touch and gamepad, as held buttons and a total turn. Turns are [pitch, yaw], in degrees.

import { element } from "./view.js";

const DEGREES_PER_PIXEL = 0.1;
const DEGREES_PER_TOUCHED_PIXEL = 0.35;
const KEY_RATES = [20, 120]; // Degrees a second. A tap aims finely, and a held arrow speeds up.
const KEY_FINE_MS = 180;
const STICK_RATE = 160;
const DEAD_ZONE = 0.3; // Of a stick.
const THUMB_REACH = 40; // Pixels of a drag that count as a stick pushed all the way.
const ARROWS = { ArrowLeft: 1, ArrowRight: -1 };
const PAD_BUTTONS = ["Space", "KeyC", "KeyR", , , , "Mouse2", "Mouse0"];

export class Input {
  active = false;
  turned = [0, 0];
  rate = [0, 0];
  #down = new Map(); // The time at which each key or mouse button went down.
  #touches = new Map(); // By pointer.
  #pad = { codes: [], move: [0, 0], look: [0, 0] };
  #last = performance.now();

  // `changed` is called as soon as a key changes. `sensitivity` returns the factor on the mouse's turns.
  constructor(world, changed, sensitivity) {
    Object.assign(this, { world, changed });
    onkeydown = (event) => this.#press(event, event.code, true);
    onkeyup = (event) => this.#press(event, event.code, false);
    onmousedown = (event) => document.pointerLockElement && this.#press(event, `Mouse${event.button}`, true);
    onmouseup = (event) => this.#press(event, `Mouse${event.button}`, false);
    onmousemove = ({ movementX, movementY }) => document.pointerLockElement && this.#look(movementX, movementY, DEGREES_PER_PIXEL * sensitivity());
    onblur = () => {
      this.#down.clear();
      this.#touches.clear();
      changed();
    };
  }

  #press(event, code, down) {
    if (!this.active || !(code in this.world.keys || code in ARROWS) || (down && (event.ctrlKey || event.metaKey))) return;
    event.preventDefault();
    if (this.#down.has(code) === down) return;
    down ? this.#down.set(code, performance.now()) : this.#down.delete(code);
    this.advance();
    this.changed();
  }

  // Starts the total anew, for a new seat.
  reset(active) {
    Object.assign(this, { active, turned: [0, 0] });
    this.#down.clear();
    if (!active) document.exitPointerLock?.();
  }

  // Lets a view take the mouse and touches. A finger on its left half is a stick, and one on its right half turns.
  attach(view) {
    if (this.world.combat) {
      const trigger = element("button", view, { className: "trigger for-touch", textContent: "Fire" });
      trigger.onpointerdown = trigger.onpointerup = trigger.onpointercancel = (event) => this.#press(event, "Mouse0", event.type === "pointerdown");
    }
    view.onpointerdown = (event) => {
      if (event.pointerType === "mouse") return document.pointerLockElement || view.requestPointerLock()?.catch(() => {});
      const box = view.getBoundingClientRect(), at = [event.clientX, event.clientY];
      this.#touches.set(event.pointerId, { moves: at[0] < box.left + box.width / 2, from: at, at });
    };
    view.onpointermove = (event) => {
      const touch = this.#touches.get(event.pointerId);
      if (!touch) return;
      if (!touch.moves) this.#look(event.clientX - touch.at[0], event.clientY - touch.at[1], DEGREES_PER_TOUCHED_PIXEL);
      touch.at = [event.clientX, event.clientY];
    };
    view.onpointerup = view.onpointercancel = (event) => this.#touches.delete(event.pointerId);
  }

  #look(right, down, scale) {
    this.turned = [this.turned[0] + scale * down, this.turned[1] - scale * right];
  }

  get held() {
    const thumbs = [...this.#touches.values()].filter(({ moves }) => moves);
    const sticks = [this.#pad.move, ...thumbs.map(({ from, at }) => at.map((x, axis) => (x - from[axis]) / THUMB_REACH))];
    const pushed = sticks.flatMap(([x, y]) => this.world.walk.filter((_, index) => [-y, y, -x, x][index] > DEAD_ZONE));
    const pressed = [...this.#down.keys(), ...this.#pad.codes].map((code) => this.world.keys[code]);
    return [...new Set([...pushed, ...pressed])].filter(Boolean).sort();
  }

  // Adds what the arrows and the gamepad have turned since the last call.
  advance() {
    const now = performance.now(), seconds = Math.min(now - this.#last, 100) / 1000;
    this.#last = now;
    this.turned = this.turned.map((total, axis) => total + seconds * this.rate[axis]);

    const pad = this.active && [...(navigator.getGamepads?.() ?? [])].find(Boolean);
    const [x = 0, y = 0, ...look] = pad ? pad.axes : [];
    this.#pad = { codes: PAD_BUTTONS.filter((_, index) => pad && pad.buttons[index]?.pressed), move: [x, y] };
    const [right, down] = [0, 1].map((axis) => (Math.abs(look[axis]) > DEAD_ZONE / 2 ? STICK_RATE * look[axis] * Math.abs(look[axis]) : 0));
    let yaw = -right;
    for (const [code, sign] of Object.entries(ARROWS)) {
      if (this.#down.has(code)) yaw += sign * KEY_RATES[Number(now - this.#down.get(code) > KEY_FINE_MS)];
    }
    this.rate = [down, yaw].map((rate, axis) => Math.max(-this.world.turnRates[axis], Math.min(rate, this.world.turnRates[axis])));
  }
}
