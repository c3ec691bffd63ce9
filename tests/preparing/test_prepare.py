import json
import shutil
from contextlib import ExitStack

import mrcfile
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddw
from ddw.errors import DdwError, InputError, SettingsError, StorageError
from ddw.preparing import stage
from ddw.preparing.selection import grid_corners, quotas, split_corners
from ddw.settings.stages import Cutting
from ddw.subtomos import ownership
from ddw.subtomos.folder import SubtomoFolder
from tests.support import TINY_SUBTOMOS, contents, finish, halves_in, started, tiny_fit, with_hook


@pytest.fixture
def prepare(phantom, tmp_path):
    def run(**changes):
        ddw.prepare_data(**halves_in(phantom) | TINY_SUBTOMOS | {"project_dir": tmp_path} | changes)
        return json.loads((tmp_path / "subtomos" / "manifest.json").read_text())

    return run


def test_each_subtomo_is_where_the_manifest_says_with_reflection_past_the_end(
    prepare, phantom, tmp_path
):
    manifest = prepare(subtomo_size=24, pad_before_subtomo_extraction=True)
    padded = np.pad(mrcfile.read(phantom / "odd.mrc"), (0, 60), "reflect")
    for split, subtomos in manifest["cubes"].items():
        for number, (_, z, y, x) in enumerate(subtomos):
            subtomo = torch.load(tmp_path / f"subtomos/{split}_subtomos/subtomo1/{number}.pt")
            assert np.array_equal(subtomo, padded[z : z + 34, y : y + 34, x : x + 34])


def test_a_thin_tomogram_names_the_largest_box(prepare):
    with pytest.raises(InputError, match="--subtomo-size 16, the largest that fits"):
        prepare(subtomo_size=32)


def test_the_mask_keeps_the_subtomos_that_hold_enough_of_it(prepare, tmp_path, capsys):
    mask = np.zeros((32, 48, 56), "i1")
    mask[2:, 9:30, 20:] = 1
    mrcfile.write(tmp_path / "mask.mrc", mask)
    every = prepare(val_fraction=0)["cubes"]["fitting"]
    kept = prepare(val_fraction=0, mask_files=tmp_path / "mask.mrc", overwrite=True)["cubes"][
        "fitting"
    ]
    assert kept == [
        [0, z, y, x]
        for _, z, y, x in every
        if mask[z : z + 24, y : y + 24, x : x + 24].mean() >= 0.3
    ]
    assert f"keeps {len(kept)} of 9" in capsys.readouterr().err
    for bad, words in ((mask * 2, "other than 0 and 1"), (mask[1:], "has shape")):
        mrcfile.write(tmp_path / "mask.mrc", bad, overwrite=True)
        with pytest.raises(InputError, match=words):
            prepare(mask_files=tmp_path / "mask.mrc", overwrite=True)


@pytest.mark.parametrize("limit", [None, 12])
def test_a_region_split_shares_no_voxel(prepare, limit):
    subtomos = prepare(
        subtomo_size=8,
        subtomo_extraction_strides=[20, 7, 7],
        val_split="region",
        max_subtomos=limit,
    )["cubes"]
    fitting, val = (np.array(subtomos[split])[:, 1:] for split in ("fitting", "val"))
    assert len(fitting) > len(val) > 0
    assert np.abs(fitting[:, None] - val).max(axis=-1).min() >= 12
    assert limit in (None, len(fitting) + len(val))


def test_validation_takes_the_subtomos_that_cost_nothing(tmp_path):
    cutting = Cutting(
        project_dir=tmp_path,
        subtomo_size=48,
        subtomo_extraction_strides=[30, 31, 31],
        val_split="region",
    )
    corners = grid_corners((128, 192, 256), cutting, "a lamella")
    fullness = np.where(corners[:, 0] == 30, 1, 0.7)
    split = split_corners(corners, 256, cutting, 0, fullness)
    assert sorted(split["val"][:, 0]) == [0, 30, 60]
    assert len(split["fitting"]) == 78
    assert np.abs(split["fitting"][:, None] - split["val"]).max(axis=-1).min() >= 68


@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.integers(1, 200))
def test_a_cap_is_shared_out_evenly(counts, total):
    kept = quotas(counts, total)
    assert sum(kept) == min(total, sum(counts))
    assert all(
        own == count or own >= max(kept) - 1 for own, count in zip(kept, counts, strict=True)
    )


def test_the_same_request_again_is_done_and_another_needs_overwrite(prepare):
    assert prepare() == prepare()
    with pytest.raises(SettingsError, match="--overwrite"):
        prepare(seed=1)
    assert prepare(seed=1, overwrite=True)["seed"] == 1


def test_overwriting_spares_the_users_files_and_link(prepare, tmp_path):
    prepare()
    shutil.move(tmp_path / "subtomos", tmp_path / "fast")
    (tmp_path / "subtomos").symlink_to(tmp_path / "fast")
    (tmp_path / "fast/notes.txt").write_text("mine")
    prepare(seed=1, overwrite=True)
    assert (tmp_path / "subtomos").is_symlink()
    assert (tmp_path / "fast/notes.txt").exists()
    (tmp_path / "fast/val_subtomos/subtomo0/picked.pt").write_text("mine")
    with pytest.raises(StorageError, match=r"picked\.pt is not a subtomogram"):
        prepare(seed=2, overwrite=True)


def test_subtomos_that_a_fit_is_reading_are_not_replaced(prepare, tmp_path):
    prepare()
    with (
        ownership.as_reader(tmp_path / "subtomos"),
        pytest.raises(StorageError, match="is reading"),
    ):
        prepare(seed=1, overwrite=True)


class Killed(BaseException):
    pass


def die_at(monkeypatch, owner, name, call):
    real, calls = getattr(owner, name), iter(range(10**6))

    def dying(*arguments):
        if next(calls) == call:
            raise Killed
        return real(*arguments)

    monkeypatch.setattr(owner, name, dying)


def test_a_killed_run_leaves_the_old_subtomos_or_none(prepare, tmp_path, monkeypatch):
    die_at(monkeypatch, stage, "write_subtomo", 5)
    with pytest.raises(Killed):
        prepare()
    with pytest.raises(DdwError, match="no fitting subtomograms"):
        ddw.fit_model(project_dir=tmp_path, **tiny_fit("matched"))
    prepare()
    before = contents(tmp_path / "subtomos")
    die_at(monkeypatch, stage, "write_subtomo", 5)
    with pytest.raises(Killed):
        prepare(seed=1, overwrite=True)
    with ownership.as_reader(tmp_path / "subtomos"):
        pass
    assert contents(tmp_path / "subtomos") == before


@pytest.mark.parametrize("rename", [0, 3, 7])
def test_a_run_killed_in_the_swap_is_finished_by_the_next_reader(
    prepare, tmp_path, monkeypatch, rename
):
    prepare()
    die_at(monkeypatch, type(tmp_path), "rename", rename)
    with pytest.raises(Killed):
        prepare(val_fraction=0.5, overwrite=True)
    with ownership.as_reader(tmp_path / "subtomos"):
        assert SubtomoFolder.open(tmp_path / "subtomos").counts == {"fitting": 4, "val": 5}


AT_ONCE = """
import os, time
from ddw.preparing import stage
from ddw.storage.lease import Lease
write = stage.write_subtomo
def slowly(path, subtomo):
    with open(os.environ["LOG"], "a") as log:
        print(os.getpid(), file=log)
    time.sleep(0.1)
    write(path, subtomo)
stage.write_subtomo = slowly
open(f"{os.environ['LOG']}-{os.getpid()}", "w").close()
while len(os.listdir(os.path.dirname(os.environ["LOG"]))) < 3:
    time.sleep(0.01)
"""
NO_LEASE = "Lease.acquire = Lease.check = lambda *_: None"


@pytest.mark.slow
@pytest.mark.parametrize("guarded", [True, False])
def test_f3_unrelated_commands_at_once_give_one_result(phantom, subtomos, tmp_path, guarded):
    (tmp_path / "log").mkdir()
    environ = with_hook(tmp_path / "hook", AT_ONCE + ("" if guarded else NO_LEASE))
    environ["LOG"] = str(tmp_path / "log" / "writes")
    options = halves_in(phantom) | TINY_SUBTOMOS | {"project_dir": tmp_path, "overwrite": True}
    with ExitStack() as stack:
        commands = [
            stack.enter_context(started("prepare-data", options, environ=environ)) for _ in range(3)
        ]
        codes = [finish(command)[0] for command in commands]
    writers = set((tmp_path / "log" / "writes").read_text().split())
    clean = (
        codes == [0, 0, 0]
        and len(writers) == 1
        and contents(tmp_path / "subtomos") == contents(subtomos)
    )
    assert clean == guarded


@pytest.mark.slow
def test_ranks_share_out_the_tomograms_and_cut_the_same_subtomos(prepare, phantom, tmp_path):
    three = {name: files * 3 for name, files in halves_in(phantom).items()}
    prepare(**three)
    prepare(**three, subtomo_dir=tmp_path / "by two", gpu=[0, 1])
    assert contents(tmp_path / "by two") == contents(tmp_path / "subtomos")
