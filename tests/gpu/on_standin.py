"""What test_standin.py runs in one process: python -m tests.gpu.on_standin FOLDER PHANTOM."""

from tests.gpu import standin  # isort: skip

import json
import os
import sys
import threading
import traceback
import weakref
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.distributed.memory import MemoryBudget
from ddw.fitting.fit import Fit
from ddw.fitting.step import Stepper
from ddw.inference.inputs import InputReader
from ddw.models.general import SHIPPED_WEIGHTS
from ddw.models.model import ModelCard
from ddw.models.registry import new_model
from ddw.physics.fourier import filtered
from ddw.physics.wedge import Wedge
from ddw.recipes.base import Recipe
from ddw.recipes.matched import Matched
from ddw.settings.stages import UnetParams
from tests.support import TINY_SUBTOMOS, correlation, halves_in, rewritten, tiny_fit

DEVICE = torch.device(standin.NAME, 0)


def this_thread():
    return "main" if threading.current_thread() is threading.main_thread() else "other"


def count_reads(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".pt"):
        standin.count("read" if this_thread() == "main" else "read ahead")


def costs(work):
    before = standin.ledger.copy()
    work()
    return by_kind(standin.ledger - before)


def by_kind(ledger):
    kinds = {
        kind: Counter() for kind in ("operation", "upload", "wait", "read", "read ahead", "replay")
    }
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
    """From the start of each step to that of the next, with resident subtomograms."""
    options = TINY_SUBTOMOS | {"subtomo_extraction_strides": [8, 12, 16], "max_subtomos": 16}
    optics = {"adapted": {}, "matched": {"defocus_um": 2}}
    for recipe, ctf in optics.items():
        ddw.prepare_data(**halves_in(phantom), **options, **ctf, project_dir=folder / recipe)
    return {recipe: steps_of(recipe, folder / recipe) for recipe in optics}


def steps_of(recipe, folder):
    ledgers, shapes, take = [], set(), Stepper.step

    def counted(stepper, batch, *arguments):
        ledgers.append(standin.ledger.copy())
        hook = stepper._module.model.register_forward_pre_hook(
            lambda _, inputs: shapes.add(inputs[0].shape[1:])
        )
        with hook:
            loss = take(stepper, batch, *arguments)
        within.append(by_kind(standin.ledger - ledgers[-1]))
        return loss

    within, every = [], {"update_subtomo_missing_wedges_every_n_epochs": 2}
    with patch.object(Stepper, "step", counted):
        options = every | {"recipe": recipe, "width": 4 if recipe == "matched" else None}
        ddw.fit_model(project_dir=folder, gpu=0, num_epochs=4, seed=0, **options)
    between = [by_kind(after - before) for before, after in pairwise(ledgers)]
    return {"between": between, "within": within, "shapes": len(shapes)}


def graphs(folder, phantom):
    """Fits with a CTF, a smaller last batch, and wedge updates at another size than the box."""
    options = TINY_SUBTOMOS | {"subtomo_extraction_strides": [8, 12, 16], "max_subtomos": 9}
    ddw.prepare_data(**halves_in(phantom), **options, defocus_um=2, project_dir=folder)
    options = {"project_dir": folder, "gpu": 0, "width": 4, "seed": 0, "verbose": True}
    options |= {"num_epochs": 2, "batch_size": 2, "update_subtomo_missing_wedges_every_n_epochs": 1}

    def fitted(**more):
        before, said = standin.ledger.copy(), StringIO()
        with redirect_stderr(said), redirect_stdout(said):
            weights = read_checkpoint(Path(ddw.fit_model(**options | more))).weights
        replays = by_kind(standin.ledger - before)["replay"].total()
        return torch.cat([one.flatten() for one in weights.values()]), replays, said.getvalue()

    def compared(**more):
        weights, replays, said = fitted(**more)
        return {"error": float((weights - plain).abs().max()), "replays": replays, "said": said}

    def waiting(graph, *arguments):
        standin.count("wait")

    plain, replays, _ = fitted(cuda_graphs=False)
    found = {"off": replays, "on": compared()}
    with patch.object(standin.Graph, "record", waiting):
        found["refused"] = compared()
    with patch.object(standin.Graph, "forget_results", lambda graph: graph._calls.clear()):
        found["stale"] = compared()
    with patch.object(Matched, "losses", lambda *a, **k: -Recipe.losses(*a, **k), create=True):
        found["another loss"] = compared()
    return found


def writes(folder, phantom):
    """Which threads write and sync the files of a fit, from its first step to its end."""
    ddw.prepare_data(**halves_in(phantom), **TINY_SUBTOMOS, project_dir=folder)
    written, synced, sync, run = Counter(), Counter(), os.fsync, Fit.run

    def counted(descriptor):
        synced[this_thread()] += 1
        sync(descriptor)

    def opened(event, arguments):
        if event == "open" and os.fsync is counted and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            written[this_thread()] += str(arguments[0]).startswith(str(folder))

    def watched(fit):
        with patch("os.fsync", counted):
            run(fit)
        found.update(updates=fit.state.generation, benchmark=torch.backends.cudnn.benchmark)
        modules.append(weakref.ref(fit.stepper._module))

    found, modules = {}, []
    sys.addaudithook(opened)
    with patch.object(Fit, "run", watched):
        ddw.fit_model(project_dir=folder, gpu=0, **tiny_fit("matched", num_epochs=2))
    return found | {"written": +written, "synced": synced, "freed": modules[0]() is None}


def layouts(folder, phantom):
    """The type and the layout of what each convolution but the first is given."""
    card, given = ModelCard(recipe="matched", network={"width": 8}), set()
    model = new_model(card).placed(DEVICE, "bfloat16")

    def note(_, inputs):
        given.add(f"{inputs[0].dtype}, channels {'last' if inputs[0].stride(1) == 1 else 'first'}")

    for module in model.modules():
        if isinstance(module, torch.nn.Conv3d) and module is not model.unet.stem:
            module.register_forward_pre_hook(note)
    model(torch.ones(1, 16, 16, 16, device=DEVICE))
    return sorted(given)


def slabs(folder, phantom):
    """Beads, a background and a CTF, in slabs: on the device, on the host, and moving there."""
    gold = torch.zeros(32, 48, 56)
    gold[14:18, 9:12, 26:30] = gold[6:10, 23:26, 10:14] = 50
    gold = (filtered(gold, Wedge(-60, 60).mask(gold.shape)) + torch.linspace(-5, 5, 56)).numpy()
    rewritten(phantom, folder, lambda half: half + gold * half.std())
    options = halves_in(folder) | {"defocus_um": 2, "project_dir": folder}
    options["voxel_size_angstrom"] = 15  # a smaller volume has no background
    ddw.prepare_data(**options, **TINY_SUBTOMOS)
    ddw.fit_model(project_dir=folder, **tiny_fit("matched", num_epochs=1))
    options |= {"precision": "float32", "return_tomos": True, "check_result": False}
    options |= {"strength": 0.8, "fill_wedge": False, "mw_angle": 60}
    expected, prepare = ddw.refine_tomogram(**options)[0], InputReader._read

    def cramped(reader, rows):
        if rows.start and reader.device == DEVICE:
            raise torch.OutOfMemoryError
        return prepare(reader, rows)

    def refined(room):
        before = standin.ledger.copy()
        with patch.object(MemoryBudget, "of", lambda _: MemoryBudget(2**30, 0, room, room)):
            volume = ddw.refine_tomogram(**options, gpu=0)[0]
        lines = by_kind(standin.ledger - before)["operation"]
        error = float((volume - expected).abs().max() / expected.std())
        return {"error": error, "modules": sorted({line.split(":")[0] for line in lines})}

    with patch("ddw.inference.runner._MIN_SLAB_ROWS", 16):
        found = {"device": refined(2**30), "host": refined(0)}
        with patch.object(InputReader, "_read", cramped):
            return found | {"out of memory": refined(2**30)}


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


def general(folder, phantom):
    """With no fit, in the 16 bits that a GPU takes by default."""
    options = halves_in(phantom) | {"model_checkpoint_file": SHIPPED_WEIGHTS, "return_tomos": True}
    (expected,) = ddw.refine_tomogram(**options, precision="float32")
    return correlation(ddw.refine_tomogram(**options, gpu=0)[0], expected)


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
    for scenario in (rules, steps, graphs, writes, layouts, slabs, run, general, paper):
        try:
            if scenario.__name__ in (names or [scenario.__name__]):
                results[scenario.__name__] = scenario(Path(home, scenario.__name__), Path(phantom))
        except Exception:
            results[scenario.__name__] = traceback.format_exc()
    Path(home, "results.json").write_text(json.dumps(results))
