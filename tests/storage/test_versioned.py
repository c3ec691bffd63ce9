import json

import pytest
import torch

from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.checkpoints.versions import FitRecord
from ddw.project.results import Result
from ddw.project.run_record import RunRecord
from ddw.storage.migrations import CHECKPOINT, FORMATS, Format, NewerFile
from ddw.subtomos.manifest import Manifest


@pytest.mark.parametrize("kind", [FitRecord, Manifest, Result, RunRecord])
def test_a_record_of_the_next_version_is_not_taken_for_a_damaged_one(kind, tmp_path):
    path, newest = tmp_path / "file.json", FORMATS[kind.format_key].version
    path.write_text(json.dumps({kind.format_key: newest + 1}))
    with pytest.raises(NewerFile, match=r"file.json was written by a newer ddw"):
        kind.read(path)


def test_a_checkpoint_of_the_next_version_is_refused(tmp_path):
    torch.save({"ddw_format": CHECKPOINT.version + 1}, tmp_path / "a.ckpt")
    with pytest.raises(NewerFile, match="Upgrade ddw"):
        read_checkpoint(tmp_path / "a.ckpt")


def test_a_file_passes_through_each_later_upgrade_in_order(tmp_path):
    kind = Format("version", 4)
    for version in (3, 1, 2):
        kind.upgrade_from(version)(lambda old, path, n=version: {"steps": [*old["steps"], n]})
    assert kind.upgraded({"version": 2, "steps": []}, tmp_path) == {"steps": [2, 3]}
    assert kind.upgraded(kind.stamped({"steps": []}), tmp_path)["steps"] == []
