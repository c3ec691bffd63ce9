"""Voxels in and out, in the one axis order: sources, sinks and tiles."""
