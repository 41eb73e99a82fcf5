"""From a game to batches: recording, ticks to controls, labels, the TFDS builder and the Grain loader."""
