"""Signs in a producer's folder that a volume's CTF was corrected by more than a phase flip."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ddw.formats.aretomo import SESSION, session_beside
from ddw.formats.names import places_of
from ddw.formats.star import read_star

_JOB_OPTION = ("rlnJobOptionVariable", "rlnJobOptionValue")
_RELION_FLAGS = re.compile(r"(?<!\S)--(ctf|skip_wiener|fourier)(?!\S)")


def earlier_correction(volume: Path) -> str | None:
    """The evidence, in words."""
    programs = (_warp, _relion, _aretomo)
    signs = (sign for place in places_of(volume) for find in programs for sign in find(place))
    return next(signs, None)


def _warp(volume: Path) -> Iterator[str]:
    """With --deconv, Warp writes deconv/ and deconvolves the halves, but not the whole."""
    twin = volume.parent.parent / "deconv" / volume.name
    if volume.parent.name in ("even", "odd", "deconv") and os.path.isfile(twin):
        yield f"Warp deconvolved it, as {twin} shows"


def _relion(volume: Path) -> Iterator[str]:
    job = volume.parent.parent / "job.star"
    if volume.parent.name != "tomograms" or not os.path.isfile(job):
        return
    for row in (row for table in read_star(job) for row in table.rows):
        name, value = (row[label].text if label in row else "" for label in _JOB_OPTION)
        if name == "do_fourier" and value.lower() in ("yes", "true"):
            yield f"RELION applied a Wiener filter, as do_fourier in {job} shows"
        if name == "other_args" and _RELION_FLAGS.search(value):
            yield f"RELION corrected it, as other_args in {job} shows"


def _aretomo(volume: Path) -> Iterator[str]:
    if "_Vol." in volume.name and (session_beside(volume) or {}).get("corrctf") == 3:
        yield f"AreTomo3 multiplied it by the CTF, as CorrCTF in {volume.with_name(SESSION)} shows"
