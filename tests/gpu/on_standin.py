"""What test_standin.py runs in one process: python -m tests.gpu.on_standin FOLDER PHANTOM."""

from tests.gpu import standin  # isort: skip

import json
import sys
import threading
import traceback
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.fitting.step import Stepper
from ddw.recipes.model import ModelCard
from ddw.recipes.registry import new_model
from ddw.settings.stages import UnetParams
from tests.support import TINY_SUBTOMOS, correlation, halves_in, tiny_fit

DEVICE = torch.device(standin.NAME, 0)


def count_reads(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".pt"):
        ahead = threading.current_thread() is not threading.main_thread()
        standin.count("read ahead" if ahead else "read")


def costs(work):
    before = standin.ledger.copy()
    work()
    return by_kind(standin.ledger - before)


def by_kind(ledger):
    kinds = {kind: Counter() for kind in ("operation", "upload", "wait", "read", "read ahead")}
    for (kind, line), times in ledger.items():
        kinds[kind][line] = times
    return kinds


def rules(folder, phantom):
    """The stand-in itself notices what it should."""
    ones, host = torch.ones(3, device=DEVICE), torch.ones(3)
    tries = {
        "adding": lambda: ones + 1,
        "item": lambda: ones[0].item(),
        "cpu": ones.cpu,
        "mask": lambda: ones[ones > 0],
        "new_tensor": lambda: ones.new_tensor([1.0]),
        "pageable": lambda: host.to(DEVICE, non_blocking=True),
        "pinned": lambda: host.pin_memory().to(DEVICE, non_blocking=True),
    }
    found = {name: costs(work) for name, work in tries.items()}
    found = {name: [one["upload"].total(), one["wait"].total()] for name, one in found.items()}
    try:
        ones + host
    except RuntimeError as error:
        found["mixing"] = str(error)
    return found


def steps(folder, phantom):
    """From the start of each step to that of the next, for the default recipe with a CTF."""
    options = TINY_SUBTOMOS | {"subtomo_extraction_strides": [8, 12, 16], "max_subtomos": 16}
    ddw.prepare_data(**halves_in(phantom), **options, defocus_um=2, project_dir=folder)
    ledgers, sizes, take = [], [], Stepper.step

    def counted(stepper, batch, *arguments):
        ledgers.append(standin.ledger.copy())
        sizes.append(batch.count)
        return take(stepper, batch, *arguments)

    with patch.object(Stepper, "step", counted):
        last = ddw.fit_model(
            project_dir=folder,
            gpu=0,
            width=4,
            num_epochs=4,
            update_subtomo_missing_wedges_every_n_epochs=2,
            seed=0,
        )
    between = [by_kind(after - before) for before, after in pairwise(ledgers)]
    return {"steps": between, "batch": sizes[0], "recipe": read_checkpoint(Path(last)).card.recipe}


def run(folder, phantom):
    """`ddw run` finds the device; what it restores there is what the CPU restores."""
    halves = [phantom / "even.mrc", phantom / "odd.mrc"]
    options = {"mw_angle": 60, "width": 4, "subtomo_size": 16, "num_epochs": 1}
    before = standin.ledger.total()
    ddw.run(*halves, project_dir=folder, precision="float32", **options)
    operations = standin.ledger.total() - before
    checkpoint = max(folder.glob("logs/version_0/checkpoints/epoch/*.ckpt"))
    options = halves_in(phantom) | {"model_checkpoint_file": checkpoint, "return_tomos": True}
    volumes = [ddw.refine_tomogram(**options, gpu=gpu, precision="float32")[0] for gpu in (0, None)]
    return {"operations": operations, "correlation": correlation(*volumes)}


def paper(folder, phantom):
    """A fit in float16 and its resume, and what a step of the network holds in each precision."""
    ddw.prepare_data(**halves_in(phantom), **TINY_SUBTOMOS, project_dir=folder)
    options = tiny_fit("paper", gpu=0, project_dir=folder, precision="float16", num_epochs=1)
    first = ddw.fit_model(**options)
    second = ddw.fit_model(**options | {"num_epochs": 2}, resume_from_checkpoint=first)
    held, network = Counter(), UnetParams(chans=4).network_arguments
    for precision in ("float32", "bfloat16"):

        def keep(tensor, precision=precision):
            held[precision] += tensor.numel() * tensor.element_size()
            return tensor

        model = new_model(ModelCard(recipe="paper", network=network)).placed(DEVICE, precision)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(torch.ones(1, 16, 16, 16, device=DEVICE))
    return {"epochs": read_checkpoint(Path(second)).epoch, "held": held}


if __name__ == "__main__":
    home, phantom, *names = sys.argv[1:]
    sys.addaudithook(count_reads)
    results = {}
    for scenario in (rules, steps, run, paper):
        try:
            if scenario.__name__ in (names or [scenario.__name__]):
                results[scenario.__name__] = scenario(Path(home, scenario.__name__), Path(phantom))
        except Exception:
            results[scenario.__name__] = traceback.format_exc()
    Path(home, "results.json").write_text(json.dumps(results))
