import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data() -> Path:
    folder = os.environ.get("DDW_TEST_DATA")
    if not folder:
        pytest.skip("set DDW_TEST_DATA to the folder of real samples")
    return Path(folder)
