"""The last guard: a result that disagrees with its input does not get its normal name."""

import mrcfile
import numpy as np
import pytest

import ddw
from ddw.errors import DdwError
from ddw.models.model import Model
from tests.specimens import recorded, written
from tests.support import correlation, halves_in, run_command, with_hook

pytestmark = pytest.mark.slow

INVERTING = """
from ddw.models.model import Model
Model.forward = lambda _, volumes: -volumes
Model.streamed = lambda _, rows, shape, first, handover: (-r for r in [*rows][first:])
"""


def test_the_command_fails_and_renames_the_volume(models, phantom, tmp_path):
    options = halves_in(phantom) | {"model_checkpoint_file": models["matched"]}
    code, output = run_command(
        "refine-tomogram",
        options | {"output_dir": tmp_path / "out"},
        environ=with_hook(tmp_path / "hook", INVERTING),
    )
    assert code != 0
    assert "disagrees with its input" in output
    assert "Traceback" not in output
    assert [path.name for path in tmp_path.glob("out/*.mrc")] == ["even+odd_refined_REJECTED.mrc"]


@pytest.mark.parametrize("noise", [0.3, 12])
def test_a_run_without_a_report_is_guarded_at_any_dose(
    models, phantom, tmp_path, monkeypatch, noise
):
    truth = np.tile(mrcfile.read(phantom / "truth.mrc"), (1, 3, 3))  # enough to show signal at 12
    halves = written(tmp_path, recorded(truth, noise, by_tilt=True))
    options = {"project_dir": tmp_path / "p", "model": models["matched"], "report": False}
    monkeypatch.setattr(Model, "forward", lambda _, volumes: -volumes)
    monkeypatch.setattr(
        Model, "streamed", lambda _, rows, shape, first, handover: (-r for r in [*rows][first:])
    )
    with pytest.raises(DdwError, match="disagrees with its input"):
        ddw.run(*halves, **options)
    assert not list(tmp_path.rglob("*_refined.mrc"))
    (accepted,) = ddw.run(*halves, **options, check_result=False)
    assert correlation(mrcfile.read(accepted), truth) < 0
