import shutil

import pytest
import torch

import ddw
from ddw.models.weights import Weights
from ddw.networks.gated import GatedUNet
from ddw.networks.mirrors import SharedWeights
from ddw.networks.whitened import WhitenedNet
from ddw.pretraining import stage

pytestmark = pytest.mark.slow

TINY = {"widths": [8, 8, 8], "down_blocks": [1, 1], "up_blocks": [1, 1]}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    torch.manual_seed(0)
    path, network = tmp_path_factory.mktemp("start") / "start.safetensors", GatedUNet(**TINY)
    SharedWeights(network.parameters(), [(0,), (1,), (2,)]).share_values()
    Weights(TINY, [{"seed": 7}], network.state_dict()).write(path)
    return {"init_from": path, "steps": 4, "averaged_steps": 3, "rate": 0.5, "batch_size": 2} | {
        "box_width": 24,
        "box_height": 16,
        "slabs": 1,
        "save_every": 2,
        "precision": "float32",
    }


@pytest.fixture(scope="module")
def unbroken(options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    ddw.pretrain(output_dir=folder, **options)
    return folder / "general.safetensors"


def flat(path):
    return torch.cat([one.flatten() for one in Weights.read(path).tensors.values()])


def test_it_goes_on_from_weights_and_keeps_mirror_images_alike(options, unbroken):
    weights, network = Weights.read(unbroken), GatedUNet(**TINY)
    assert [run["seed"] for run in weights.runs] == [7, 0]
    assert 1e-4 < (flat(unbroken) - flat(options["init_from"])).std() < 0.02
    network.load_state_dict(weights.tensors)
    volume = torch.randn(1, 16, 16, 16)
    answer, mirrored = network(volume), network(volume.flip(1)).flip(1)
    assert (mirrored - answer).std() < 2e-3 * answer.std()  # the file holds float16


def test_a_stopped_run_ends_with_the_same_bits(options, unbroken, tmp_path, monkeypatch):
    save = stage._Training._save

    def save_and_stop(training):
        save(training)
        raise ddw.Interrupted("Stopped.")

    with monkeypatch.context() as patch, pytest.raises(ddw.Interrupted):
        patch.setattr(stage._Training, "_save", save_and_stop)
        ddw.pretrain(output_dir=tmp_path, **options)
    for other in ({"seed": 1}, {"init_from": None}):
        with pytest.raises(ddw.SettingsError, match="other options"):
            ddw.pretrain(output_dir=tmp_path, **options | other)
    ddw.pretrain(output_dir=tmp_path, **options)
    assert (tmp_path / unbroken.name).read_bytes() == unbroken.read_bytes()


def test_a_damaged_state_is_named_and_the_weights_stay(options, unbroken, tmp_path):
    shutil.copytree(unbroken.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "state.pt").write_bytes((tmp_path / "state.pt").read_bytes()[:999])
    with pytest.raises(ddw.InputError, match=r"state.pt is damaged.*--init-from"):
        ddw.pretrain(output_dir=tmp_path, **options)
    assert (tmp_path / unbroken.name).read_bytes() == unbroken.read_bytes()


def test_the_result_is_the_mean_of_the_last_steps(options, unbroken, tmp_path, monkeypatch):
    steps, save = [], stage._Training._save

    def save_and_keep(training):
        steps.append(training.network.head.weight.detach().clone())
        save(training)

    monkeypatch.setattr(stage._Training, "_save", save_and_keep)
    ddw.pretrain(output_dir=tmp_path, **options | {"save_every": 1})
    result = Weights.read(unbroken).tensors["head.weight"]
    assert (result - sum(steps[1:]) / 3).std() < 0.05 * (result - steps[-1]).std()


def test_two_ranks_equal_one(options, unbroken, tmp_path):
    ddw.pretrain(output_dir=tmp_path, num_processes=2, **options)
    moved = flat(unbroken) - flat(options["init_from"])
    assert (flat(tmp_path / unbroken.name) - flat(unbroken)).std() < 0.02 * moved.std()


def test_each_part_is_trained_without_a_change_to_the_other(options, tmp_path):
    def trained(part, start):
        more = {"part": part, "init_from": start, "output_dir": tmp_path / part, "rate": 0.1}
        ddw.pretrain(**options | more, num_processes=2 if part == "caps" else 1)
        path = tmp_path / part / "general.safetensors"
        before, after = (Weights.read(one).tensors for one in (start, path))
        kept = {name for name in before if torch.equal(before[name], after[name])}
        assert kept == {name for name in after if name.startswith("caps.") != (part == "caps")}
        return path

    weights = Weights.read(trained("unet", trained("caps", options["init_from"])))
    network, planes = WhitenedNet(**weights.network), torch.randn(1, 24, 32)
    network.load_state_dict(weights.tensors)
    caps = network.caps(planes)
    for axis in (1, 2):
        assert (network.caps(planes.flip(axis)).flip(axis) - caps).std() < 5e-3 * caps.std()


def test_caps_need_a_unet_to_learn_from(tmp_path):
    with pytest.raises(ddw.SettingsError, match="--init-from"):
        ddw.pretrain(output_dir=tmp_path, part="caps")
