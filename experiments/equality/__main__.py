"""Checks that the working tree computes what a release did. The status is 1 if it does not."""

from absl import app, flags

from experiments.equality.compare import CORRECTED, RELEASE, ROOT, computed, differences, released
from experiments.equality.studies import STUDIES
from jaxdrop.errors import listed

COMMIT = flags.DEFINE_string("release", RELEASE, "The commit to compare with.")
CHOSEN = flags.DEFINE_list("studies", list(STUDIES), "The studies to run.")


def main(_: list[str]) -> int:
    status = 0
    for study in CHOSEN.value or ():
        expected = released(study, COMMIT.value, ROOT / ".equality_cache")
        changed = differences(expected, computed(study, ROOT))
        for name in [name for name in changed if name in CORRECTED]:
            print(f"{study}: {name} is corrected: in {RELEASE}, {CORRECTED[name]}")
            changed.remove(name)
            del expected[name]
        if changed:
            print(f"{study}: DIFFERS in {listed(changed)}", flush=True)
            status = 1
        else:
            print(f"{study}: {len(expected)} arrays are equal", flush=True)
    return status


app.run(main)
