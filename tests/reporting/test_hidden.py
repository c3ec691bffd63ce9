"""What the report calls unseen has no bearing on the fit."""

from pathlib import Path

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.reporting import assessment
from tests.specimens import written
from tests.support import tiny_fit

pytestmark = pytest.mark.slow


def test_the_default_recipe_learns_nothing_from_the_reports_unseen_blocks(
    phantom, tmp_path, monkeypatch
):
    """They are turned upside down, which keeps the tomogram's mean and deviation."""
    halves = np.stack([mrcfile.read(phantom / name) for name in ("even.mrc", "odd.mrc")])

    def fitted(name, halves):
        first, second = written(tmp_path / name, halves)
        project = {"project_dir": tmp_path / name, "verbose": False}
        ddw.prepare_data(
            tomo0_files=[first],
            tomo1_files=[second],
            subtomo_size=16,
            subtomo_extraction_strides=[8, 24, 16],
            val_split="region",
            mw_angle=60,
            seed=0,
            **project,
        )
        last = Path(ddw.fit_model(**tiny_fit("matched"), **project))
        weights = read_checkpoint(last).weights
        return torch.cat([values.flatten() for values in weights.values()])

    def turned(boxes):
        changed = halves.copy()
        for box in boxes:
            changed[np.ix_((0, 1), *box)] = halves[np.ix_((0, 1), *box)][:, ::-1]
        return changed

    plain, unseen, grown = fitted("plain", halves), [], assessment.grown
    monkeypatch.setattr(assessment, "grown", lambda *given: unseen.extend(grown(*given)) or unseen)
    ddw.report(project_dir=tmp_path / "plain", verbose=False)
    assert unseen
    assert (fitted("unseen", turned(unseen)) - plain).abs().max() < 1e-4
    seen = (range(32), range(20, 28), range(24, 32))
    assert (fitted("seen", turned([seen])) - plain).abs().max() > 1e-3
