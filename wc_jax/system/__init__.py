"""Files, videos, clocks and the limits of the machine."""
