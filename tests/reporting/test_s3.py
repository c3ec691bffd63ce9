import json
import shutil

import pytest

import ddw
from tests.storage.test_remote import s3  # noqa: F401


@pytest.mark.slow
def test_logs_inputs_and_results_on_s3(s3, tmp_path):  # noqa: F811
    ddw.run(
        f"{s3.url}/even.mrc",
        f"{s3.url}/odd.mrc",
        project_dir=tmp_path,
        logdir=f"{s3.url}/logs",
        output_dir=f"{s3.url}/out",
        subtomo_size=16,
        width=4,
        num_epochs=2,
        mw_angle=60,
        verbose=False,
    )
    first = json.loads((tmp_path / "report.json").read_text())
    assert first["notes"] == []

    shutil.rmtree(tmp_path / ".ddw-staging")
    again = ddw.report(project_dir=tmp_path, verbose=False)
    assert again["fit"]["checkpoint"].startswith(f"{s3.url}/logs/version_0/")
    assert again["tomograms"][0]["wedge"]["score"] == pytest.approx(
        first["tomograms"][0]["wedge"]["score"], abs=1e-3
    )
