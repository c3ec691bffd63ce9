from pathlib import Path

import pytest

from ddw.errors import InputError
from ddw.formats.star import parse_star
from ddw.formats.text import read_text
from ddw.formats.tomogram_list import TomogramList


def rows(text):
    tables = parse_star(Path("a.star"), text)
    return [{label: cell.text for label, cell in row.items()} for t in tables for row in t.rows]


@pytest.mark.parametrize(
    "text",
    [
        "data_\nloop_\n_a #1\n_b #2\n01 x\n",
        "DATA_\nLOOP_ _a _b\n\n# a comment\n'01' \"x\" # another\nstop_\n",
        "data_global\n_a 01\n_b x\n",
    ],
)
def test_every_form_of_a_table_gives_the_same_row(text):
    assert rows(text) == [{"a": "01", "b": "x"}]


@pytest.mark.parametrize("path", ["5'UTR/a.mrc", "grid#2/a.mrc", "data_even/a.mrc"])
def test_paths_stay_as_written(path):
    assert rows(f"data_\nloop_\n_a\n_b\n{path} 1\n") == [{"a": path, "b": "1"}]


def test_a_list_of_too_many_tomograms_is_refused(tmp_path):
    (path := tmp_path / "a.star").write_text("data_\nloop_\n_rlnTomoName\n" + "a\n" * 10_001)
    with pytest.raises(InputError, match="limit of 10,000 tomograms"):
        TomogramList.read(path)


def test_what_starfile_writes_is_read_as_starfile_reads_it(tmp_path):
    starfile, pandas = pytest.importorskip("starfile"), pytest.importorskip("pandas")
    table = pandas.DataFrame({"file": ["my cell.mrc", "b.mrc"], "angle": [-48.5, 66.0]})
    starfile.write({"general": {"count": 2}, "global": table}, path := tmp_path / "a.star")
    general, *ours = rows(read_text(path))
    assert general == {"count": "2"}
    theirs = starfile.read(path)["global"].to_dict("records")
    assert [row | {"angle": float(row["angle"])} for row in ours] == theirs
