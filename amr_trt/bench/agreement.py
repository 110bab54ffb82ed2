"""Whether two paths found the same things. A fast path that finds others proves nothing."""

from collections.abc import Sequence

from amr_trt.core.results import Named
from amr_trt.tasks.boxes.comparison import SCORE_SLACK, numbered, twins

Found = Sequence[Named]


class Disagreement(Exception):
    """A comparison failed. Exit code 1."""


def unmatched(one: Found, other: Found, threshold: float) -> Found:
    """The detections, on either side, that are clear of the threshold and have no counterpart."""
    alike = twins(*numbered(one, other))
    return [
        Named(label, score, box)
        for side, table in ((one, alike), (other, alike.T))
        for (label, score, box), row in zip(side, table, strict=True)
        if score > threshold + SCORE_SLACK and not row.any()
    ]


def check_agreement(
    name: str, ours: Sequence[Found], theirs: Sequence[Found], score: float
) -> None:
    """One in twenty may differ, since close candidates of two classes can swap places."""
    strays = [s for a, b in zip(ours, theirs, strict=True) for s in unmatched(a, b, score)]
    total = sum(map(len, (*ours, *theirs)))
    if len(strays) > total / 20:
        label, its_score, _ = strays[0]
        raise Disagreement(
            f"{name} and our pipeline differ on {len(strays)} of {total} detections, such as a "
            f"{label} at {its_score:.2f}, so it was not timed. Try `--precision fp32`."
        )
