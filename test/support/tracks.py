"""Seeded scenes with known identities, and their scores by motmetrics.

A shot is one frame: its stamp, the detections, and the truth as rows of x1, y1, x2, y2, identity.
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import motmetrics
import numpy as np

from amr_trt.core.results import Detections
from amr_trt.scene.tracking.reuse import Reuse
from amr_trt.scene.tracking.tracker import Tracker

WIDTH, HEIGHT, FOCAL = 640, 480, 460.0
LENS = np.array([[FOCAL, 0, WIDTH / 2], [0, FOCAL, HEIGHT / 2], [0, 0, 1]])
TUD = Path(motmetrics.__file__).parent / "data"


@dataclass
class Shot:
    stamp_ns: int
    rows: np.ndarray
    truth: np.ndarray
    yaw: float = 0.0


def read_mot(path):
    """Frame, identity, x1, y1, x2, y2, score."""
    table = np.loadtxt(path, delimiter=",", ndmin=2)[:, :7]
    table[:, 4:6] += table[:, 2:4]
    return table


def footage(detections, labels, fps):
    found, truth = read_mot(detections), read_mot(labels)
    truth = truth[truth[:, 6] != 0]
    found[found[:, 6] < 0, 6] = 1
    shots = []
    for frame in range(1, int(truth[:, 0].max()) + 1):
        rows = np.pad(found[found[:, 0] == frame, 2:], ((0, 0), (0, 1))).astype(np.float32)
        here = truth[truth[:, 0] == frame]
        shots.append(Shot(round((frame - 1) * 1e9 / fps), rows, here[:, [2, 3, 4, 5, 1]]))
    return shots


def detect(truth, random, jitter=0.04, missed=0.1, false=0.3):
    """A detector that shakes, misses, and invents `false` boxes a frame."""
    boxes = truth[random.random(len(truth)) >= missed, :4]
    boxes = boxes + random.normal(0, jitter, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    rows = [[*box, random.uniform(0.4, 0.95), 0] for box in boxes]
    for _ in range(random.poisson(false)):
        corner = random.uniform(0, [WIDTH, HEIGHT])
        rows.append([*corner, *corner + random.uniform(20, 120, 2), random.uniform(0.25, 0.5), 0])
    rows = np.array(rows, np.float32).reshape(-1, 6)
    return rows[np.argsort(-rows[:, 4])]


def view(places, sizes, position, yaw):
    """Upright things on the floor, from a camera 0.6 m up. Those behind others are hidden."""
    ahead, left = (
        (places - position) @ [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
    ).T
    truth = np.zeros((0, 5))
    for index in np.argsort(ahead):
        if not 0.8 < ahead[index] < 12:
            continue
        half, tall = sizes[index, 0] / 2, sizes[index, 1]
        sides = np.array([-left[index] - half, 0.6 - tall, -left[index] + half, 0.6])
        whole = sides * FOCAL / ahead[index] + [WIDTH / 2, HEIGHT / 2] * 2
        box = whole.clip(0, [WIDTH, HEIGHT] * 2)
        shared = np.minimum(truth[:, 2:4], box[2:]) - np.maximum(truth[:, :2], box[:2])
        hidden = shared.clip(0).prod(axis=1).sum()
        if (box[2:] - box[:2]).prod() - hidden > 0.4 * (whole[2:] - whole[:2]).prod():
            truth = np.vstack([truth, [*box, index]])
    return truth


def walkers(seed, times_s, **detector):
    """Ten people who stroll and turn before a still camera."""
    random = np.random.default_rng(seed)
    sizes = random.uniform([0.45, 1.5], [0.65, 1.9], (10, 2))
    middle, phase = random.uniform([5, -3], [9, 3], (10, 2)), random.uniform(0, 7, (10, 2))
    rate = random.uniform(0.2, 0.6, (10, 2))
    shots = []
    for time_s in times_s:
        truth = view(middle + [2, 3] * np.sin(rate * time_s + phase), sizes, np.zeros(2), 0)
        shots.append(Shot(round(time_s * 1e9), detect(truth, random, **detector), truth))
    return shots


def drive(seed, fps, things=40, **detector):
    """6 s at 1.5 m/s among still things of one class: straight, then 1 rad/s left, then right."""
    random = np.random.default_rng(seed)
    places = random.uniform([0, -6], [14, 12], (things, 2))
    sizes = random.uniform([0.25, 0.3], [0.8, 1.8], (things, 2))
    position, yaw, shots = np.zeros(2), 0.0, []
    for time_s in np.arange(0, 6, 1 / fps):
        truth = view(places, sizes, position, yaw)
        shots.append(Shot(round(time_s * 1e9), detect(truth, random, **detector), truth, yaw))
        turn = (0 if time_s < 1 else 1 if time_s < 3 else -1) / fps
        position = position + 1.5 / fps * np.array([np.cos(yaw + turn / 2), np.sin(yaw + turn / 2)])
        yaw += turn
    return _by_visit(shots)


def _by_visit(shots):
    """A thing that comes back after half a second out of sight counts as another."""
    last_ns, visits = {}, Counter()
    for shot in shots:
        for row in shot.truth:
            visits[row[4]] += shot.stamp_ns - last_ns.get(row[4], shot.stamp_ns) > 5e8
            last_ns[row[4]] = shot.stamp_ns
            row[4] += 100 * visits[row[4]]
    return shots


def turned(angle):
    """The homography of a turn to the left, which is all that is known without depth."""
    cos, sin = np.cos(angle), np.sin(angle)
    return LENS @ [[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]] @ np.linalg.inv(LENS)


def follow(tracker, shots, told=False):
    """Each shot's rows and IDs."""
    results = []
    for before, shot in zip([shots[0], *shots], shots, strict=False):
        camera = turned(shot.yaw - before.yaw) if told else None
        results.append((shot.rows, tracker.update(Detections(shot.rows), shot.stamp_ns, camera)))
    return results


def overlap(first, second):
    a, b = first[:, None, :4], second[None, :, :4]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0)
    areas = (a[..., 2:] - a[..., :2]).prod(axis=2) + (b[..., 2:] - b[..., :2]).prod(axis=2)
    return shared.prod(axis=2) / (areas - shared.prod(axis=2))


def score(shots, results, metrics=("mota", "idf1")):
    """Of the boxes that have an ID, matched at an IoU of 0.5."""
    events = motmetrics.MOTAccumulator(auto_id=True)
    for shot, (rows, ids) in zip(shots, results, strict=True):
        iou = overlap(shot.truth, rows[ids >= 0])
        events.update(shot.truth[:, 4], ids[ids >= 0], np.where(iou >= 0.5, 1 - iou, np.nan))
    return motmetrics.metrics.create().compute(events, metrics=list(metrics)).iloc[0].to_dict()


def reusing(frames, shots, config):
    """Each frame's rows and IDs as a pipeline would give them, and its inference's age."""
    tracker, reuse, results, ages_ns = Tracker(), Reuse(config), [], []
    for frame, shot in zip(frames, shots, strict=True):
        age_ns = reuse.reusable_age_ns(frame)
        if age_ns is None:
            results.append((shot.rows, tracker.update(Detections(shot.rows), frame.stamp_ns)))
            reuse.inferred(frame)
        else:
            size = frame.image.width, frame.image.height
            predicted, ids = tracker.predict(frame.stamp_ns, size)
            results.append((predicted.rows, ids))
        ages_ns.append(age_ns or 0)
    return results, np.array(ages_ns)
