"""The tuned recipe's defaults that depend on the kind of device."""

DEFAULT_BOX = {"cpu": 32, "cuda": 64}
DEFAULT_STEPS = {"cpu": 2000, "cuda": 8000}
MAX_CUBES = {"cpu": 256, "cuda": 1024}  # that `ddw run` cuts
