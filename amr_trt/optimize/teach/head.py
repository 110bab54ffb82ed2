"""Logistic regression from patches to floor, and how well it does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from amr_trt.core.image import Bytes
from amr_trt.model.checkpoint import Array
from amr_trt.model.floor import PATCH_PX, SPLIT
from amr_trt.optimize.teach.examples import FLOOR, OTHER

FALSE_FLOOR_COST = 2.0  # Against 1 for floor that is missed.
_PULL = 0.1  # Towards the head that it starts from, which knows things that a site may not show.
_BLANK_LOGIT = -6.0


@dataclass(frozen=True)
class EncodedPicture:
    """One picture, as the backbone sees it. `labels` has the size of its input."""

    features: Array
    labels: Bytes

    def share_of(self, label: int) -> Array:
        """For each patch, in each of its parts."""
        rows, columns = (side // PATCH_PX for side in self.labels.shape)
        part = PATCH_PX // SPLIT
        shares = (
            (self.labels == label).reshape(rows, SPLIT, part, columns, SPLIT, part).mean((2, 5))
        )
        return np.asarray(shares.swapaxes(1, 2).reshape(rows * columns, -1), np.float32)

    def floor(self, head: Array) -> NDArray[np.bool_]:
        """As the model's graph gives it."""
        height, width = self.labels.shape
        logits = (self.features @ head[:-1] + head[-1]).reshape(-1, width // PATCH_PX, SPLIT, SPLIT)
        cells = logits.swapaxes(1, 2).reshape(len(logits) * SPLIT, -1)
        return np.asarray(cv2.resize(cells, (width, height)) > 0)

    def counts(self, head: Array) -> NDArray[Any]:
        """The pixels of floor that is found, of false floor, and of floor that is missed."""
        found, floor = self.floor(head), self.labels == FLOOR
        parts = found & floor, found & (self.labels == OTHER), ~found & floor
        return np.array([part.sum() for part in parts])


def blank_head(like: Array) -> Array:
    """It calls nothing floor, so that a head fitted from it calls nothing unfamiliar floor."""
    head = np.zeros_like(like)
    head[-1] = _BLANK_LOGIT
    return head


def fit_head(pictures: Sequence[EncodedPicture], start: Array) -> Array:
    features = np.concatenate([picture.features for picture in pictures])
    floor, other = (np.concatenate([p.share_of(n) for p in pictures]) for n in (FLOOR, OTHER))
    weights, count = floor + FALSE_FLOOR_COST * other, (floor + other).sum() / SPLIT**2

    def loss(flat: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        head = flat.reshape(start.shape).astype(np.float32)
        logits, moved = features @ head[:-1] + head[-1], head - start
        errors = (weights * expit(logits) - floor) / count
        value = (weights * np.logaddexp(0, logits) - floor * logits).sum(dtype=float) / count
        slope = np.vstack([features.T @ errors.astype(np.float32), errors.sum(0)]) + _PULL * moved
        return value + _PULL / 2 * (moved**2).sum(dtype=float), slope.astype(float).ravel()

    best = minimize(loss, start.ravel().astype(float), jac=True, method="L-BFGS-B", tol=1e-6).x
    return np.asarray(best.reshape(start.shape), np.float32)


def figures(counts: NDArray[Any]) -> dict[str, float]:
    found, false, missed = map(int, counts)
    wholes = {"iou": found + false + missed, "precision": found + false, "recall": found + missed}
    return {name: round(found / max(whole, 1), 4) for name, whole in wholes.items()}
