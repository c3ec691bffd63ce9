"""A pair of halves with its axes, wedge, CTF and scale."""
