import json

import pytest
import torch

from ddw.checkpoints.checkpoint import CHECKPOINT_FORMAT, read_checkpoint
from ddw.checkpoints.versions import FitRecord
from ddw.errors import StorageError
from ddw.project.layout import Project
from ddw.project.results import Result, forget_results
from ddw.project.run_record import RunRecord
from ddw.storage.versioned import NewerFile
from ddw.subtomos.manifest import Manifest


@pytest.mark.parametrize("kind", [FitRecord, Manifest, Result, RunRecord])
def test_a_record_of_the_next_version_is_not_taken_for_a_damaged_one(kind, tmp_path):
    path, newest = tmp_path / "file.json", kind.model_fields[kind.format_key].default
    path.write_text(json.dumps({kind.format_key: newest + 1}))
    with pytest.raises(NewerFile, match=r"file.json was written by a newer ddw"):
        kind.read(path)


def test_a_checkpoint_of_the_next_version_is_refused(tmp_path):
    torch.save({"ddw_format": CHECKPOINT_FORMAT + 1}, tmp_path / "a.ckpt")
    with pytest.raises(NewerFile, match="Upgrade ddw"):
        read_checkpoint(tmp_path / "a.ckpt")


def test_a_folder_in_the_place_of_a_record_is_named(tmp_path):
    (Project(tmp_path).result_records / "a.mrc.json").mkdir(parents=True)
    with pytest.raises(StorageError, match=r"a.mrc.json: Is a directory"):
        forget_results(Project(tmp_path), set())
