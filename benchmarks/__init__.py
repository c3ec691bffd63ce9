"""Measurements of quality, speed and memory. Run each as `python -m benchmarks.NAME`."""
