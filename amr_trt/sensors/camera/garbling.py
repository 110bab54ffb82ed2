"""Signs that bytes are no picture of the layout that they claim.

In any picture, a pixel is most like the pixels that touch it. Each mistake of a driver breaks that
in a way of its own. Every check here gives the mistake and its fix, or an empty text.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.encodings import Layout
from amr_trt.core.image import Bytes

Levels = NDArray[np.float32]  # Brightness, from 0 to 255.

_RANDOM = 60.0  # Levels between neighbours. Random bytes differ by 85, and gravel by up to 45.
_PLAIN = 4.0  # A difference in levels that shows, and that rounding does not make.
_TEXTURE = 0.3  # The share of two rows that rise and fall together, less the share that differs.
_CLEAR = 4.0  # Standard deviations by which two rows match best at one shift.
_EDGE, _EDGES = 8.0, 7  # The levels of an edge, and how many of them two rows must share.


def difference(one: NDArray[np.generic], other: NDArray[np.generic]) -> float:
    """The mean of the absolute differences."""
    return float(cv2.norm(one, other, cv2.NORM_L1)) / max(one.size, 1)


def across(rows: NDArray[np.generic], lag: int = 1) -> float:
    """The mean difference between samples that are `lag` apart in a row."""
    return difference(rows[:, lag:], rows[:, :-lag]) if rows.shape[1] > lag else 0.0


def swapped_bytes(wide: NDArray[np.uint16]) -> str:
    """For 16-bit samples. In the right order, noise is in the low byte and shapes in the high."""
    swapped = wide.byteswap()
    step, swapped_step = across(wide), across(swapped)
    if step > 257 * _PLAIN and 2 * swapped_step * _spread(wide) < step * _spread(swapped):
        return "Its bytes are in the wrong order. Correct the publisher's `is_bigendian`."
    return ""


def swapped_luma(pairs: Bytes, layout: Layout) -> str:
    """For rows of YUYV or UYVY. A real U and V differ, where two pixels' luma is alike."""
    luma_at = int(layout is Layout.UYVY)
    luma, chroma = (np.ascontiguousarray(pairs[:, at::2]) for at in (luma_at, 1 - luma_at))
    spread = _spread(chroma)
    if spread < _PLAIN or across(chroma) > 1.2 * across(chroma, 2):
        return ""
    alternates = across(luma) > 2 * across(luma, 2) + 1
    if alternates or _spread(luma) < spread / 3 or difference(luma, chroma) < spread / 2:
        return (
            "Its colour bytes hold brightness, as when YUYV and UYVY are mixed up. "
            "Correct the publisher's encoding."
        )
    return ""


def random_bytes(rows: Bytes) -> str:
    """A third of the rows is enough, and so are any that have only a filling after them."""
    steps = cv2.absdiff(rows[:, 1:], rows[:, :-1]).mean(axis=1, dtype=np.float32)
    if np.count_nonzero(steps > _RANDOM) >= max(np.count_nonzero(steps) / 3, 1):
        return (
            "Its pixels are random, as compressed or damaged bytes are. "
            "Check the publisher's encoding, and the camera's link."
        )
    return ""


def interleaved(rows: Bytes) -> str:
    """Channels that are taken for pixels come round every two to four."""
    if across(rows) > 1.5 * min(across(rows, lag) for lag in (2, 3, 4)) + _PLAIN / 2:
        return (
            "Its columns alternate, as when the pixels have another size than the encoding says. "
            "Correct the publisher's encoding."
        )
    return ""


def planar(grid: Levels) -> str:
    """Three planes that are read as pixels show the picture three times across, and three down."""
    rows, columns = len(grid) // 3, grid.shape[1] // 3
    like = across(grid, columns) + _PLAIN / 8
    # A pattern, such as a rack, is as like itself at some shorter distance.
    if any(like > 0.6 * across(grid, lag) for lag in range(columns // 2, columns - 1)):
        return ""
    detail = grid - grid.mean(axis=1, keepdims=True)
    thirds = [_spread(detail[start : start + rows]) for start in (0, rows, 2 * rows)]
    if min(thirds) < max(thirds) / 3:  # Signs on a plain wall repeat across it, and not down it.
        return ""
    like = difference(detail[rows:], detail[:-rows])
    if like > 0.8 * difference(detail[rows // 2 :], detail[: -(rows // 2)]):
        return ""
    return (
        "It shows one picture nine times, as when channels are sent as planes. "
        "Have the publisher interleave them."
    )


def sheared(upper: Bytes, lower: Bytes) -> str:
    """For rows, and the rows below them.

    A slanting line is no evidence. So many edges must move by the same amount, in most rows.
    """
    rows, count = np.concatenate([upper, lower]).astype(np.float32), len(upper)
    edges = np.zeros((len(rows), cv2.getOptimalDFTSize(rows.shape[1])), np.float32)
    # Clipped, so that a few strong ones do not decide.
    np.clip(rows[:, 1:] - rows[:, :-1], -_EDGE, _EDGE, out=edges[:, 1 : rows.shape[1]])
    spectra = cv2.dft(edges, flags=cv2.DFT_ROWS)
    product = cv2.mulSpectrums(spectra[count:], spectra[:count], cv2.DFT_ROWS, conjB=True)
    match = cv2.idft(product, flags=cv2.DFT_ROWS | cv2.DFT_REAL_OUTPUT)  # At every shift.
    shifts, best = match.argmax(axis=1), match.max(axis=1)
    clear = best > _CLEAR * np.sqrt(np.einsum("ij,ij->i", match, match) / match.shape[1])
    moved = clear & (match[:, 0] < 0.85 * best)
    enough = max(0.65 * np.count_nonzero(clear), count / 4)
    if np.count_nonzero(moved) < enough:
        return ""
    # Wrong padding need not be a whole number of pixels, and then the shift wavers by one.
    usual = np.bincount(shifts[moved]).argmax()
    agreeing = np.flatnonzero(moved & (abs(shifts - usual) <= 1))
    if len(agreeing) < enough:
        return ""
    rich = sum(_share_much(edges[n], np.roll(edges[count + n], -shifts[n])) for n in agreeing)
    if rich < len(agreeing) / 2:
        return ""
    return "Each row is shifted against the one above. Correct the publisher's width and step."


def _share_much(edges: Levels, others: Levels) -> bool:
    """Whether two rows have more in common than a few lines: a texture, or many clear edges."""
    both = edges + others
    turns = np.count_nonzero(np.diff(np.sign(both[abs(both) > 1.4 * _EDGE])))
    return bool(turns + 1 >= _EDGES or np.sign(edges * others).mean() > _TEXTURE)


def unrelated_rows(upper: Bytes, lower: Bytes) -> str:
    """A width that is far off puts another part of the picture under each row."""
    if difference(upper, lower) > 2 * _PLAIN:
        far = 1.2 * max(across(upper, 11), across(upper, 16)) + _PLAIN
        # Most of them, since a few may lie along a level edge.
        if np.median(cv2.absdiff(upper, lower).mean(axis=1)) > far:
            return "Its rows do not fit together. Correct the publisher's width and step."
    return ""


def _spread(values: NDArray[np.generic]) -> float:
    return float(cv2.meanStdDev(values)[1].item())
