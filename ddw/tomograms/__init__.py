"""The record of a tomogram: its halves, axes, wedge, CTF, statistics, mask and beads."""
