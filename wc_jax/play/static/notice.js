// The line above the views, which says what has gone wrong, if anything has.

const SILENT_SECONDS = 3;
const HOST_SECONDS = 5; // For which a guest waits for its host without a word.
const RESTARTED_SECONDS = 10;
const since = (time) => (performance.now() - time) / 1000;

export const isSilent = (heard) => since(heard) > SILENT_SECONDS;

// `began` is the time at which the page heard of this `world`, and `heard` that of the last message.
export function notice({ connected, began, heard, restarted, world, peers, seating, place }) {
  if (!connected) return world ? "The game has stopped, or the connection is lost. Trying again… If it has stopped, start wc-jax play again." : "Connecting…";
  if (isSilent(heard)) return `The game has sent nothing for ${Math.floor(since(heard))} s. It hangs, or its machine is too slow or asleep.`;
  const host = world.seats.some(({ slot, local }) => slot === world.host && !local) && peers.find(({ slot }) => slot === world.host);
  if (host?.state === "has left") return "The host has left, so you are alone here. Its next game needs a new invitation.";
  if (host?.state === "not here yet" && since(began) > HOST_SECONDS) return "The host does not answer. If its game has ended or started again, ask for a new invitation.";
  const refused = peers.find(({ state }) => state === "refused");
  if (refused) return `Seat ${refused.slot} ${refused.remark}.`;
  if (seating.own === null && seating.yours?.length && place.seat !== -1) return `Another tab of yours has seat ${seating.yours[0]}. Close that to play it here.`;
  if (seating.own !== place.seat && seating.taken?.includes(place.seat)) return `Someone else has seat ${place.seat}. Pick another, or wait for it.`;
  return restarted && since(began) < RESTARTED_SECONDS ? "The game has started again, so this is a new world." : "";
}
