"""A seeded part of benchmarks/fuzz.py: a damaged file is read, or is refused with a message."""

from contextlib import closing
from itertools import islice

import pytest

from benchmarks.fuzz import input_readers, stored_readers


@pytest.mark.parametrize(
    ("readers", "count"),
    [(input_readers, 60), pytest.param(stored_readers, 40, marks=pytest.mark.slow)],
)
def test_no_damaged_file_gives_a_traceback(tmp_path, readers, count):
    for name, reader in readers(tmp_path).items():
        with closing(reader.trials(seed=0)) as trials:
            assert len(list(islice(trials, count))) == count, name
