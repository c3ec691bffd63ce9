"""The cost of making a sample against scipy's splines, and the network's share of a step."""

import time
from collections.abc import Callable

import numpy as np
import torch
import typer
from scipy import ndimage

from ddw.fitting.plan import Plan
from ddw.fitting.recipes import recipe_for
from ddw.fitting.samples import Sample
from ddw.inference.checkpoint import network_arguments
from ddw.inference.model import Model, ModelCard
from ddw.physics.rotation import random_rotation
from ddw.physics.wedge import Wedge
from ddw.settings.stages import UnetParams, enlarged


def main(box: int = 96, device: str = "cpu") -> None:
    torch.set_num_threads(1)
    place, edge, rng = torch.device(device), enlarged(box), np.random.default_rng(0)
    sample = Sample(torch.randn(2, edge, edge, edge), None, Wedge(-60, 60), None).to(place)
    card = ModelCard(recipe="paper", network=network_arguments(UnetParams()), subtomo_size=box)
    recipe = recipe_for(Plan.model_construct(card=card, adam={"lr": 4e-4}))
    model = Model(card).placed(place, "auto")
    (optimizer,) = recipe.optimizers(model)

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(3):
            began = time.perf_counter()
            work()
            if place.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        return min(times)

    def with_splines() -> None:
        matrix = random_rotation(rng)
        offset = (edge - 1) / 2 - matrix @ np.full(3, (box - 1) / 2)
        for half in sample.halves.cpu().numpy():
            ndimage.affine_transform(half, matrix, offset, (box,) * 3, order=3)

    def step() -> None:
        recipe.losses(model, [sample], [rng]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    ours, theirs = seconds(lambda: recipe.examples([sample], [rng])), seconds(with_splines)
    inputs = recipe.examples([sample], [rng]).inputs
    network, whole = seconds(lambda: model(inputs).sum().backward()), seconds(step)
    print(f"| at box {box} on {device}, {model.dtype} | seconds | |\n|---|---|---|")
    print(
        f"| a sample: both halves and the masks | {ours:.3f} | {theirs / ours:.1f} times faster |"
    )
    print(f"| scipy's splines: both halves, no masks | {theirs:.3f} | |")
    print(
        f"| a step of the paper's default network | {whole:.3f} | {network / whole:.0%} network |"
    )


if __name__ == "__main__":
    typer.run(main)
