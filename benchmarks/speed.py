"""The cost of making a sample against scipy's splines, and the network's share of a step."""

import time
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import typer
from scipy import ndimage

from ddw.models.model import ModelCard
from ddw.models.registry import new_model
from ddw.physics.rotation import random_rotation
from ddw.physics.wedge import Wedge
from ddw.recipes.registry import recipe_for
from ddw.settings.stages import UnetParams, enlarged
from ddw.subtomos.dataset import Imaging, Subtomo


def main(box: int = 96, device: str = "cpu") -> None:
    torch.set_num_threads(1)
    place, edge, rng = torch.device(device), enlarged(box), np.random.default_rng(0)
    sample = Subtomo(torch.randn(2, edge, edge, edge, device=place), None, Imaging(Wedge(-60, 60)))
    card = ModelCard(recipe="paper", network=UnetParams().network_arguments, subtomo_size=box)
    recipe = recipe_for(card)
    model = new_model(card).placed(place, "auto")
    (optimizer,) = recipe.optimizers(model, {"lr": 4e-4})

    def seconds(work: Callable[[], object], repeats: int = 3) -> float:
        times = []
        for _ in range(repeats):
            began = time.perf_counter()
            work()
            if place.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        return min(times)

    def with_splines(size: int) -> None:
        """Both halves and a mask. DeepDeWedge rotates all that is stored, and then crops it."""
        matrix = random_rotation(rng)
        offset = (edge - 1) / 2 - matrix @ np.full(3, (size - 1) / 2)
        for subtomo in sample.halves.cpu().numpy()[[0, 1, 0]]:
            ndimage.affine_transform(subtomo, matrix, offset, (size,) * 3, order=3)

    def step() -> None:
        """All but the network, whose time varies by more than this takes."""
        with patch.object(model, "forward", lambda inputs: inputs.requires_grad_()):
            recipe.losses(model, [sample], [rng]).sum().backward()
        optimizer.step()

    ours = seconds(lambda: recipe.examples([sample], [rng], False))
    print(f"| at box {box} on {device}, {model.dtype} | seconds | |\n|---|---|---|")
    print(f"| a sample: both halves and the masks | {ours:.3f} | |")
    for name, size in (("as DeepDeWedge uses them", edge), ("on the crop alone", box)):
        theirs = seconds(partial(with_splines, size))
        print(f"| scipy's splines, {name} | {theirs:.3f} | {theirs / ours:.1f} times as long |")
    inputs = recipe.examples([sample], [rng], False).inputs
    network = seconds(lambda: model(inputs).sum().backward(), 1 if device == "cpu" else 3)
    rest = seconds(step)
    share = network / (network + rest)
    print(f"| a step of the paper's default network | {network + rest:.3f} | {share:.0%} network |")


if __name__ == "__main__":
    typer.run(main)
