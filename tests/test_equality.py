"""The check against a release. `./launch.sh equality` runs all of its studies."""

import subprocess

import numpy as np
import pytest

from experiments.equality import compare


def test_a_stopped_and_lengthened_sweep_has_the_releases_bits_and_one_other_bit_shows():
    if subprocess.run(["git", "cat-file", "-e", compare.RELEASE], cwd=compare.ROOT).returncode:
        pytest.skip("This copy lacks the release's commit.")
    study = "resumed_and_lengthened"
    released = compare.released(study, compare.RELEASE, compare.ROOT / ".equality_cache")
    found = compare.computed(study, compare.ROOT)
    assert set(found["stopped"]) == {"unfinished"}
    assert compare.differences(released, found) == list(compare.CORRECTED)
    found["run 3"].view(np.uint8)[0] ^= 1
    assert compare.differences(released, found) == ["run 3", *compare.CORRECTED]
