"""Which windows each step trains on, and how they reach the devices."""
