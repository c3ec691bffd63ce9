"""How long a step takes on this device, for a fit that is planned by time."""

import time

import numpy as np
import torch

from ddw.models.model import Model
from ddw.physics.wedge import Wedge
from ddw.recipes.registry import recipe_for
from ddw.subtomos.dataset import Imaging, Subtomo

_MOST_STEPS = 6
_ENOUGH_SECONDS = 1.0


def step_seconds(model: Model, edge: int, wedge: Wedge, batch: int) -> float:
    """Whole steps on noise: on a GPU, examples and the optimizer take as long as the network."""
    recipe, rng = recipe_for(model.card), np.random.default_rng(0)
    halves = torch.from_numpy(rng.standard_normal((2, edge, edge, edge), np.float32))
    subtomo = Subtomo(halves.to(model.device), None, Imaging(wedge))
    if (measured := recipe.measure(subtomo, model)) is not None:
        means = torch.cat([torch.ones(1), measured.cpu()]).double()[None]
        recipe.calibrate(means, [subtomo.imaging], model)
    optimizers, seconds = recipe.optimizers(model, {}), list[float]()
    # The first step is slow, because the libraries choose their kernels.
    while len(seconds) < 2 or (len(seconds) < _MOST_STEPS and sum(seconds[1:]) < _ENOUGH_SECONDS):
        began = time.monotonic()
        with torch.enable_grad():
            loss = recipe.losses(model, [subtomo] * batch, [rng] * batch).mean()
            loss.backward()
        recipe.adjust_gradients()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the device
        seconds.append(time.monotonic() - began)
    return float(np.median(seconds[1:]))
