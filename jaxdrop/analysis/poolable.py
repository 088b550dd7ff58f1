"""Whether studies of several data sets can be pooled. A suite asks before it trains."""

import itertools
from collections.abc import Mapping

from jaxdrop.errors import Conflict
from jaxdrop.store.manifest import Manifest


def check_poolable(manifests: Mapping[str, Manifest]) -> None:
    """`manifests` are by the names that messages are to use."""
    for name, manifest in manifests.items():
        if manifest.metric != "auc" and manifest.metrics[manifest.metric]["higher_is_better"]:
            raise Conflict(
                f"The metric of {name}, {manifest.metric}, is better when higher, so its changes "
                "are no share of its size. Pool a metric that is 0 at best, such as an error."
            )
    for (a, ours), (b, theirs) in itertools.combinations(manifests.items(), 2):
        if _same_data(ours, theirs):
            raise Conflict(
                f"{a} and {b} hold the same data, which would count twice. Leave one out."
            )
        for arm in ours.code.keys() & theirs.code.keys():
            for function, version in ours.code[arm].items():
                if theirs.code[arm].get(function, version) != version:
                    raise Conflict(
                        f"Arm {arm!r} has one version of {function} on {a} and another on {b}, so "
                        "it would not be one method. Run one version on both, in a new workdir."
                    )


def _same_data(a: Manifest, b: Manifest) -> bool:
    ours, theirs = a.data, b.data
    if ours.checksum == theirs.checksum:
        return True
    if ours.raw_checksum and theirs.raw_checksum:
        return ours.raw_checksum == theirs.raw_checksum
    # A folder that knows its data only as preprocessed.
    return len({(d.name, sum(d.sizes.values()), *d.classes) for d in (ours, theirs)}) == 1
