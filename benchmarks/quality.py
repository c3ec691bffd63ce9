"""Quality against fitting time: both recipes, the best blur, a ceiling, and perhaps a peer.

T is the time of the baseline fit by the paper recipe. Scores are means over the phantoms.
"""

import shlex
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import mrcfile
import numpy as np
import torch
import typer
from ddw.fitting.recipes import Tuned
from matplotlib.figure import Figure

from benchmarks.scores import best_blur
from benchmarks.trial import PAPER, PAPER_EPOCHS, Phantom, fitted, fitting_seconds, refined, show
from ddw.checkpoints.checkpoint import Checkpoint, read_checkpoint, weights_of
from ddw.recipes.registry import new_model

SHARES = {"T/20": 1 / 20, "T/4": 1 / 4}
Rows = dict[tuple[str, str], list[dict[str, float]]]


def main(
    phantom: Annotated[
        list[Path] | None, typer.Option(help="Default: simulated, seeds 101-103.")
    ] = None,
    peer: Annotated[
        str | None, typer.Option(help="A command that restores {even} and {odd} to {out}.")
    ] = None,
    paper_epochs: Annotated[
        int, typer.Option(help="Stop the paper recipe early; T is scaled.")
    ] = PAPER_EPOCHS,
    out: Path = Path("benchmark-results"),
) -> None:
    phantoms = [Phantom(folder) for folder in phantom or []]
    phantoms = phantoms or [
        Phantom.simulated(out / f"phantom-{s}", seed=s) for s in (101, 102, 103)
    ]
    out.mkdir(exist_ok=True)
    rows: Rows = defaultdict(list)

    def add(method: str, budget: str, seconds: float, values: dict[str, float]) -> None:
        rows[method, budget].append({"seconds": seconds} | values)
        show(f"{method} {budget}", rows[method, budget][-1])

    for one in phantoms:
        add("mean of the halves", "", 0, one.score(one.mean()))
        add("best Gaussian blur", "", 0, best_blur(one.read("truth"), one.mean(), *one.tilts))
        with fitted([one], **PAPER, num_epochs=paper_epochs, save_model_every_n_epochs=3) as last:
            baseline = fitting_seconds(last) * PAPER_EPOCHS / paper_epochs
            for budget, share in (SHARES | {"T": 1}).items():
                if (
                    file := last.with_name(f"epoch={round(share * PAPER_EPOCHS) - 1}.ckpt")
                ).exists():
                    add(
                        "paper",
                        budget,
                        fitting_seconds(file),
                        one.score(refined(one, file, subtomo_overlap=12)),
                    )
        for budget, share in SHARES.items():
            with fitted([one], time_limit=share * baseline) as last:
                add("tuned", budget, fitting_seconds(last), one.score(refined(one, last)))
                longest = read_checkpoint(last)
        if peer:
            add("peer", "", *_run_peer(peer, one, out / "peer.mrc"))
    ceiling = _supervised(longest, phantoms[0].tilts, out)
    for one in phantoms:
        add("ceiling", "", 0, one.score(refined(one, ceiling)))
    _write(rows, out)


def _run_peer(command: str, phantom: Phantom, output: Path) -> tuple[float, dict[str, float]]:
    files = {name: phantom.folder.absolute() / f"{name}.mrc" for name in ("even", "odd")}
    output.unlink(missing_ok=True)
    began = time.monotonic()
    subprocess.run(
        [word.format(out=output.absolute(), **files) for word in shlex.split(command)], check=True
    )
    return time.monotonic() - began, phantom.score(mrcfile.read(output))


def _supervised(like: Checkpoint, tilts: tuple[float, float], out: Path) -> Path:
    """The same network and number of steps, fitted to the ground truth of other phantoms."""
    pairs = []
    for seed in (1, 2, 3):
        other = Phantom.simulated(out / "teacher", seed=seed, tilts=[*tilts, 3])
        pairs.append(
            torch.tensor(np.stack([other.mean(), other.read("truth")]) / other.read("even").std())
        )
    torch.manual_seed(0)
    plan, rng = like.fit.plan, np.random.default_rng(0)
    model, recipe, size = (
        new_model(like.card).placed(torch.device("cpu"), "auto"),
        Tuned(plan),
        plan.subtomo_size,
    )
    optimizers = recipe.optimizers(model)
    for step in range(like.step):
        crops = []
        for pair in (pairs[index] for index in rng.integers(3, size=plan.global_batch)):
            z, y, x = (
                slice(start, start + size)
                for start in rng.integers(np.subtract(pair.shape[1:], size))
            )
            crops.append(pair[:, z, y, x].flip([axis for axis in (1, 2, 3) if rng.random() < 0.5]))
        inputs, targets = torch.stack(crops).unbind(1)
        (model(inputs) - targets).square().mean().backward()
        for optimizer, rate in zip(optimizers, recipe.rates(step, step / like.step), strict=True):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
    (out / "ceiling.ckpt").write_bytes(
        Checkpoint(like.card, weights_of(model), 1, 1, [], None).to_bytes()
    )
    return out / "ceiling.ckpt"


def _write(rows: Rows, out: Path) -> None:
    means = {
        key: {name: np.mean([run[name] for run in runs]) for name in runs[0]}
        for key, runs in rows.items()
    }
    names = ["cc", "cc_measured", "cc_wedge", "fsc"]
    lines = [f"| | fitting time | {' | '.join(names)} |", "|---" * 6 + "|"]
    for (method, budget), mean in means.items():
        seconds = f"{budget} {mean['seconds']:.0f} s" if mean["seconds"] else ""
        lines.append(f"| {method} | {seconds} | {' | '.join(f'{mean[n]:.3f}' for n in names)} |")
    (out / "quality.md").write_text("\n".join(lines) + "\n")
    print(*lines, sep="\n")

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, 4), names, strict=True):
        for index, method in enumerate(dict.fromkeys(method for method, _ in means)):
            seconds, values = zip(
                *((m["seconds"], m[name]) for k, m in means.items() if k[0] == method), strict=True
            )
            if seconds[0]:
                axes.semilogx(seconds, values, "o-", color=f"C{index}", label=method)
            else:
                axes.axhline(values[0], linestyle=":", color=f"C{index}", label=method)
        axes.set(title=name, xlabel="fitting time (s)")
        axes.minorticks_off()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(out / "quality.png", dpi=90)


if __name__ == "__main__":
    typer.run(main)
