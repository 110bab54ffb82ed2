"""Whether two paths found the same things. A fast path that finds others proves nothing."""

from collections.abc import Sequence

Found = Sequence[tuple[str, float, Sequence[float]]]  # Label, score and corners.

# Two resizes differ by a grey level, which FP16 makes a few hundredths of a score.
SCORE_SLACK = 0.1
MIN_IOU = 0.6  # Under NMS's limit: of two close candidates, either may be the one that is kept.


class Disagreement(Exception):
    """A comparison failed. Exit code 1."""


def iou(a: Sequence[float], b: Sequence[float]) -> float:
    width, height = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]), 0) for i in (0, 1))
    union = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - width * height
    return width * height / union if union else 0.0


def unmatched(one: Found, other: Found, threshold: float) -> Found:
    """The detections, on either side, that are clear of the threshold and have no counterpart."""
    return [
        (label, score, box)
        for these, those in ((one, other), (other, one))
        for label, score, box in these
        if score > threshold + SCORE_SLACK
        and not any(
            label == twin[0] and abs(score - twin[1]) < SCORE_SLACK and iou(box, twin[2]) > MIN_IOU
            for twin in those
        )
    ]


def check_agreement(
    name: str, ours: Sequence[Found], theirs: Sequence[Found], score: float
) -> None:
    """One in twenty may differ, since close candidates of two classes can swap places."""
    strays = [s for a, b in zip(ours, theirs, strict=True) for s in unmatched(a, b, score)]
    total = sum(map(len, (*ours, *theirs)))
    if len(strays) > total / 20:
        raise Disagreement(
            f"{name} and our pipeline differ on {len(strays)} of {total} detections, such as a "
            f"{strays[0][0]} at {strays[0][1]:.2f}, so it was not timed. Try `--precision fp32`."
        )
