"""The things that a model has found, kept as upright cylinders while they are out of view."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from amr_trt.scene.config import SceneConfig
from amr_trt.scene.feet import wrapped
from amr_trt.scene.odometer import out_of
from amr_trt.scene.records import Floats
from amr_trt.scene.sight import Sight
from amr_trt.scene.tracking.matching import assign
from amr_trt.scene.view import View

MOST_BODIES = 256
DOCK = ""  # The label of what an operator says is there.

BELIEVED = 0.9  # The sum of its scores, from which a body is remembered.
_PERSON_RADIUS_M = 0.2
_UNRANGED_M = 0.25  # Where a mover is put of which neither the foot nor the width has been seen.
ABSENT_S, _ABSENT_CUT_S = 1.0, 2.0  # Models miss a thing for a few frames, and part of one more.
TOO_CLOSE_M = 0.75  # Nearer than this, a model may not know a person at all.
_SIDE_RAD = math.radians(8)
LEAVING_RAD = math.radians(15)  # From the side of the view, where a model may lose a person.


@dataclass(slots=True)
class Found:
    """One detection, in the level frame. `distance_m` is to its axis.

    If it is `cut`, that is only the most that it can be. `marked` says that depth does not show it.
    """

    label: str
    score: float
    moves: bool
    person: bool
    bearing_rad: float
    half_rad: float
    distance_m: float
    height_m: float
    by_depth: bool
    cut: bool
    clipped: bool
    marked: bool
    slows: bool = False  # It moves, and sets the speed limit.


@dataclass(slots=True, eq=False)
class Body:
    """In the memory's frame. One that is `vacated` marks nothing, and may still be close by."""

    id: int
    label: str
    moves: bool
    slows: bool
    first_m: Floats
    place_m: Floats
    radius_m: float
    height_m: float
    camera: int = 0
    frame: int = 0
    seen_s: float = 0.0
    driven_m: float = 0.0
    evidence: float = 0.0
    best_score: float = 0.0
    absent_s: float = 0.0
    marked: bool = True
    by_depth: bool = False
    vacated: bool = False
    ranged: bool = False
    farthest_m: float = 0.0  # If its foot was out of view, the most that its distance could be.
    tall_m: float = 0.0  # Marks that reach this high within it are its own.

    @property
    def believed(self) -> bool:
        return self.evidence >= BELIEVED

    @property
    def walked_m(self) -> float:
        return math.dist(self.place_m.tolist(), self.first_m.tolist())


def near_m(config: SceneConfig, label: str) -> float:
    return config.slowing.get(label, (config.people_near_m,))[0]


def places_of(bodies: Sequence[Body]) -> Floats:
    return np.array([body.place_m for body in bodies]).reshape(-1, 2)


class Bodies:
    """`pose` is always from the camera's level frame to the memory's.

    `known` has the labels that each camera can find. It does not miss what it could never see.
    """

    def __init__(self) -> None:
        self.all: list[Body] = []
        self.known: dict[int, Collection[str]] = {}
        self._ids = count()

    def add(self, found: Found, place_m: Floats, radius_m: float) -> Body:
        kind = found.label, found.moves, found.slows
        body = Body(next(self._ids) % 2**31, *kind, place_m, place_m, radius_m, found.height_m)
        self.all = [*self.all[1 - MOST_BODIES :], body]
        return body

    def see(self, pose: Floats, founds: Sequence[Found], now_s: float) -> list[Body]:
        """The body of each detection, moved to where that puts it."""
        if not founds:
            return []
        polar = self._polar(pose)
        known = dict(zip(*self._match(polar, founds, now_s), strict=True))
        olds, seen, ((cos, _, from_x), (sin, _, from_y), _) = self.all, [], pose.tolist()
        for number, found in enumerate(founds):
            old = olds[known[number]] if number in known else None
            bearing_rad, distance_m, radius_m = _placed(
                found, old, polar[known[number]] if old and (old.ranged or not old.moves) else None
            )
            x, y = distance_m * math.cos(bearing_rad), distance_m * math.sin(bearing_rad)
            place_m = np.array([from_x + cos * x - sin * y, from_y + sin * x + cos * y])
            body = old or self.add(found, place_m, radius_m)
            body.place_m, body.radius_m = place_m, radius_m
            body.farthest_m = found.distance_m * found.cut
            body.ranged |= not (found.cut and found.clipped)
            body.height_m = max(found.height_m, body.height_m * found.cut)
            body.marked, body.by_depth, body.vacated = found.marked, found.by_depth, False
            body.evidence, body.absent_s = body.evidence + found.score, 0.0
            body.best_score = max(body.best_score, found.score)
            seen.append(body)
        return seen

    def miss(
        self,
        camera: int,
        view: View,
        pose: Floats,
        seen: Sequence[Body],
        founds: Sequence[Found],
        sight: Sight | None,
        step_s: float,
    ) -> None:
        """Lets go of those that this frame shows to have left."""
        missed = [body for body in self.all if body not in seen and not body.vacated]
        if not missed:
            return
        gone, places_m = set(), out_of(pose, places_of(missed))
        passed = _depth_passes(sight, missed, places_m) if sight else [False] * len(missed)
        for body, (x, y), left in zip(missed, places_m.tolist(), passed, strict=True):
            bearing_rad, distance_m = math.atan2(y, x), math.hypot(x, y)
            range_m = distance_m - body.radius_m
            if not body.by_depth:
                nearest_m, farthest_m = view.floor_span_m(bearing_rad)
                hidden = any(
                    math.cos(found.bearing_rad - bearing_rad) > math.cos(found.half_rad)
                    and found.distance_m < range_m
                    and (found.label != body.label or found.cut)
                    for found in founds
                )
                patience_s = ABSENT_S if range_m > nearest_m else math.inf
                if body.moves and TOO_CLOSE_M < range_m <= nearest_m:
                    patience_s = _ABSENT_CUT_S
                knows = body.camera == camera or body.label in self.known.get(camera, ())
                looked = knows and range_m < farthest_m and not hidden
                if looked or body.camera == camera:
                    body.absent_s = body.absent_s + step_s if looked else 0.0
                left = looked and body.absent_s >= patience_s
            at_side = abs(bearing_rad) + math.atan2(body.radius_m, distance_m) > (
                view.bearings_rad[-1] - LEAVING_RAD
            )
            if left and body.slows and (at_side or range_m < near_m(view.config, body.label)):
                body.vacated = True
            elif left:
                gone.add(body)
        self.all = [body for body in self.all if body not in gone]

    def _polar(self, pose: Floats) -> Floats:
        """Each one's bearing and distance."""
        x, y = out_of(pose, places_of(self.all)).T
        return np.array([np.arctan2(y, x), np.hypot(x, y)]).T

    def _match(
        self, polar: Floats, founds: Sequence[Found], now_s: float
    ) -> tuple[list[int], list[int]]:
        """Pairs of a detection and a body. A bearing is sure, and a range is not."""
        if not self.all:
            return [], []
        bearings, halves, distances, cut = np.array(
            [(f.bearing_rad, f.half_rad, f.distance_m, f.cut) for f in founds]
        ).T[..., None]
        radii, moves, unseen_s, farthest_m = np.array(
            [(b.radius_m, b.moves, now_s - b.seen_s, b.farthest_m) for b in self.all]
        ).T
        reach_m = 0.3 + 2 * np.minimum(unseen_s, 0.3) * moves
        farthest_m = np.maximum(farthest_m * moves * (unseen_s < ABSENT_S), polar[:, 1])
        aside_m = np.abs(wrapped(bearings - polar[:, 0])) * np.minimum(polar[:, 1], distances)
        along_m = np.maximum(polar[:, 1] - distances, (distances - farthest_m) * (1 - cut))
        along_m = np.maximum(along_m, 0)
        misfit = np.hypot(
            aside_m / (reach_m + np.maximum(radii, distances * np.sin(halves))),
            along_m / (reach_m + radii + 0.15 * distances),
        )
        same = np.array([f.label for f in founds])[:, None] == [b.label for b in self.all]
        ours, theirs = assign((1 - misfit) * same)
        return ours.tolist(), theirs.tolist()


def _placed(found: Found, old: Body | None, was: Floats | None) -> tuple[float, float, float]:
    """Bearing, distance and radius, where the image's edges may hide a part of the thing."""
    bearing_rad, distance_m, sine = found.bearing_rad, found.distance_m, math.sin(found.half_rad)
    radius_m = distance_m * sine
    if not (found.cut or found.clipped):
        return bearing_rad, distance_m, radius_m
    if not found.moves:
        if old and was is not None and (found.cut or old.radius_m > radius_m):
            return float(was[0]), float(was[1]), old.radius_m
        return bearing_rad, distance_m, radius_m
    known_m = old.radius_m if old else _PERSON_RADIUS_M if found.person else radius_m
    if found.cut:  # Its width then tells its distance, if less well than its foot did before.
        by_width_m = known_m / sine
        if was is None and found.clipped:
            by_width_m = min(by_width_m, known_m + _UNRANGED_M)
        elif was is not None and by_width_m > 0.85 * was[1]:
            by_width_m = by_width_m if by_width_m > 1.5 * was[1] and not found.clipped else was[1]
        distance_m = min(float(by_width_m), distance_m * (1 - sine) + known_m)
        distance_m = max(distance_m, known_m + 0.05)
    else:
        known_m = max(known_m, radius_m)
        distance_m += known_m - radius_m
    if found.clipped and abs(bearing_rad) > _SIDE_RAD:  # The inner side is the one that is seen.
        hidden_rad = max(math.asin(min(known_m / distance_m, 1)) - found.half_rad, 0)
        bearing_rad += math.copysign(hidden_rad, bearing_rad)
    return bearing_rad, distance_m, known_m


def _depth_passes(sight: Sight, bodies: Sequence[Body], places_m: Floats) -> list[bool]:
    low_m, high_m = np.array([(0.1, max(body.height_m, 0.3)) for body in bodies]).T
    gone: list[bool] = sight.shows_gone(places_m, low_m, high_m).tolist()
    return gone
