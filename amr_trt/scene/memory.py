"""What the sensors have seen in the robot's way. Nothing goes from it without a reason.

A mark goes when its place is seen to be empty, when the thing that made it is seen to have left,
when it is a mover's and has long been unseen, or when the robot has driven too far to know where
it is. All sensors share one memory. Each camera publishes the marks that it was the last to see,
and each lidar those that it made.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree

from amr_trt.scene.bodies import DOCK, TOO_CLOSE_M, Bodies, Body, Found, places_of
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.marks import (
    MARK,
    MOST_MARKS,
    NOBODY,
    PASSING_S,
    MarkKind,
    Marks,
    cells_of,
    centres_of,
    covered,
    joined,
    orphans,
    short_beside,
    spans,
    tall,
    twins,
)
from amr_trt.scene.odometer import Odometer, into, out_of
from amr_trt.scene.records import Flags, Floats, Ints, Recall
from amr_trt.scene.sight import Sight
from amr_trt.scene.view import View

_NEAR_M = 1.0  # What is remembered within this range can fill the view.
_DOCK_RADIUS_M = 0.6
_DROPS_LAST = 3  # Times as far as other marks.
_DRIFT = 0.1  # Of the way driven.
_SURE_SCORE = 0.6
_WITH_OWNER_M, _FROM_OWNER_M = 0.12, 0.35
_WALKED_M = 0.5
_BASE_M = 0.05


@dataclass(slots=True)
class Look:
    """One frame's standpoint. `pose` takes its level frame to the memory's.

    Unless it `remembers`, there is no odometry to remember by, or the memory is turned off.
    """

    camera: int
    view: View
    pose: Floats
    remembers: bool
    frame: int = 0


class Memory:
    def __init__(self, cell_m: float) -> None:
        self.cell_m, self.odometer = cell_m, Odometer()
        self.marks: Marks = np.zeros(0, MARK)
        self.swept: Marks = np.zeros(0, MARK)  # The lidars', which `sweeps/obstacles.py` keeps.
        self.bodies = Bodies()
        self._frames = self._cameras = 0
        self._looked_s: dict[int, float] = {}

    def join(self) -> int:
        """A new sensor's number."""
        self._cameras += 1
        return self._cameras

    def learn(
        self, look: Look, founds: Sequence[Found] | None, sight: Sight | None, clears: bool
    ) -> Floats:
        """Takes a frame in, and gives the places that it showed to be empty.

        `founds` is None where the picture shows nothing, and `clears` is false for depth that may
        be an old image.
        """
        self._frames = look.frame = (self._frames + 1) % 2**31
        now_s = self.odometer.time_s
        step_s, self._looked_s[look.camera] = now_s - self._looked_s.get(look.camera, now_s), now_s
        if founds is not None:
            seen = self.bodies.see(look.pose, founds, now_s)
            for body in seen:
                self._stamp(body, look)
            fresh = sight if clears else None
            self.bodies.miss(look.camera, look.view, look.pose, seen, founds, fresh, step_s)
        self._age(look)
        if len(self.swept):
            self._renew_swept()
        emptied_m: Floats = np.zeros((0, 2))
        if sight and look.view.config.obstacles:
            emptied_m = self._measure(look, sight, clears)
            if clears and look.remembers and len(self.swept):
                self._clear_swept(look, sight)
        self._release_owned(look)
        return emptied_m

    def recall(self, look: Look, reach_m: float) -> tuple[Floats, Ints]:
        """The centres of this camera's cells in its level frame, and how each is known."""
        marks = self.marks.compress(self.marks["camera"] == look.camera)
        old = np.where(marks["owner"] == NOBODY, Recall.REMEMBERED.value, Recall.UNSURE.value)
        keys = marks["cell"] * 4 + np.where(marks["frame"] == look.frame, Recall.SEEN.value, old)
        bodies = [b for b in self.bodies.all if b.camera == look.camera and b.marked]
        if bodies := [body for body in bodies if not body.vacated]:
            discs_m = [body.place_m + _disc(body.radius_m, self.cell_m) for body in bodies]
            ways = np.array([_recall_of(body, look).value for body in bodies])
            ways = ways.repeat([len(disc_m) for disc_m in discs_m])
            keys = np.concatenate([keys, cells_of(np.concatenate(discs_m), self.cell_m) * 4 + ways])
        # Of a cell's marks, the one that is known best counts.
        keys.sort()
        best = np.ones(len(keys), bool)
        best[1:] = keys[1:] >> 2 > keys[:-1] >> 2
        places_m = out_of(look.pose, centres_of((keys := keys[best]) >> 2, self.cell_m))
        near = np.hypot(*places_m.T) <= reach_m
        return places_m.compress(near, 0), keys[near] & 3

    def is_walled_in(self, look: Look) -> bool:
        """Whether something that is remembered stands close before the camera, across its view."""
        view, marks = look.view, self.marks
        places_m = [marks["place_m"]]
        radii_m: list[Floats] = [np.full(len(marks), self.cell_m)]
        tops_m = [np.where(marks["kind"] == MarkKind.THING, marks["high_m"], -1)]
        for body in (body for body in self.bodies.all if body.marked and not body.vacated):
            places_m.append(body.place_m[None])
            radii_m.append(np.array([body.radius_m]))
            tops_m.append(np.array([body.height_m]))
        level_m, radius_m = out_of(look.pose, np.concatenate(places_m)), np.concatenate(radii_m)
        ranges_m = np.maximum(np.hypot(*level_m.T) - radius_m, 0)
        axis_m = view.height_m + ranges_m * view.rotation[2, 2]
        tall = np.concatenate(tops_m) > np.minimum(axis_m, view.config.max_height_m) - 0.15
        near = tall & (ranges_m < _NEAR_M)
        return bool(_shaded(view, level_m[near], radius_m[near]).mean() > 0.5)

    def explains(self, look: Look, kind: int, within_m: float) -> Flags:
        """For each of the view's bearings, whether a mark of that kind lies so near on it."""
        places_m = out_of(look.pose, self.marks["place_m"][self.marks["kind"] == kind])
        places_m = places_m[np.hypot(*places_m.T) < within_m]
        return _shaded(look.view, places_m, np.full(len(places_m), 2 * self.cell_m))

    def suppose_dock(self, look: Look, ahead_m: float) -> None:
        """Something wide and tall stands so far before the camera."""
        self.bodies.all = [b for b in self.bodies.all if (b.label, b.camera) != (DOCK, look.camera)]
        distance_m, top_m = ahead_m + _DOCK_RADIUS_M, look.view.config.max_height_m
        found = Found(DOCK, 1, False, False, 0, 1, distance_m, top_m, False, False, False, True)
        body = self.bodies.add(found, into(look.pose, np.array([distance_m, 0])), _DOCK_RADIUS_M)
        body.evidence = body.best_score = 1
        self._stamp(body, look)

    def forget(self, half_side_m: float, looks: Sequence[Look] | None) -> int:
        """Within a square around the robot: all, or only the things that those `looks` show."""
        robot_m = np.zeros(2) if self.odometer.pose is None else self.odometer.pose[:2, 2]

        def chosen(places_m: Floats, low_m: Floats) -> Flags:
            shown = np.full(len(places_m), looks is None)
            for look in looks or ():
                shown |= look.view.shows(out_of(look.pose, places_m), low_m)
            within: Flags = shown & (np.abs(places_m - robot_m).max(1) <= half_side_m)
            return within

        marks, bodies = self.marks, self.bodies.all
        going = chosen(marks["place_m"], marks["low_m"])
        going &= (marks["kind"] == MarkKind.THING) | (looks is None)
        places_m = places_of(bodies)
        if looks is not None:  # It is the near side of a body that must be in view.
            away = places_m - robot_m
            radii_m = np.array([body.radius_m for body in bodies])
            places_m -= away * (radii_m / np.maximum(np.hypot(*away.T), 1e-6))[:, None]
        leaving = chosen(places_m, np.zeros(len(bodies)))
        swept = chosen(self.swept["place_m"], self.swept["low_m"])
        swept &= all(look.view.config.depth for look in looks or ())  # Else none would mark it.
        # A lidar would meet again what it has seen from this very place.
        near = np.abs(self.swept["place_m"] - robot_m).max(1) <= half_side_m
        swept |= near & (self.swept["driven_m"] == self.odometer.driven_m)
        self.marks, self.swept = marks.compress(~going), self.swept.compress(~swept)
        self.bodies.all = [body for body, left in zip(bodies, leaving, strict=True) if not left]
        return int(going.sum() + leaving.sum() + swept.sum())

    def _stamp(self, body: Body, look: Look) -> None:
        body.camera, body.frame = look.camera, look.frame
        body.seen_s, body.driven_m = self.odometer.time_s, self.odometer.driven_m

    def _age(self, look: Look) -> None:
        """Each camera keeps its own marks by its own settings."""
        config, odometer, marks = look.view.config, self.odometer, self.marks
        lasts_m = config.memory_m * np.where(marks["kind"] == MarkKind.DROP, _DROPS_LAST, 1)
        old = (odometer.driven_m - marks["driven_m"] > lasts_m) | (not look.remembers)
        unseen = odometer.time_s - marks["seen_s"] > config.keep_movers_s
        old |= unseen & ((marks["kind"] == MarkKind.TOO_NEAR) | (marks["owner"] != NOBODY))
        self.marks = marks.compress(~old | (marks["camera"] != look.camera))
        self.bodies.all = [
            body
            for body in self.bodies.all
            if body.camera != look.camera or body.frame == look.frame or self._lasts(body, look)
        ]

    def _lasts(self, body: Body, look: Look) -> bool:
        config: SceneConfig = look.view.config
        if not body.believed:
            return False
        if body.moves and self.odometer.time_s - body.seen_s > config.keep_movers_s:
            return False
        if not look.remembers:
            body.vacated = True
            return body.slows
        return self.odometer.driven_m - body.driven_m <= config.memory_m

    def _measure(self, look: Look, sight: Sight, clears: bool) -> Floats:
        too_near_m = sight.too_near_m
        if len(too_near_m):  # What was seen on the way to it is in a better place than a guess.
            bearings = look.view.bearing_index(np.arctan2(too_near_m[:, 1], too_near_m[:, 0]))
            too_near_m = too_near_m[~self._tall_near(look)[bearings]]
        old, things = self.marks, sight.things
        news = {MarkKind.THING: things}
        for kind, places_m, heights_m in (
            (MarkKind.DROP, sight.edges_m, np.zeros(len(sight.edges_m))),
            (MarkKind.TOO_NEAR, too_near_m[:, :2], too_near_m[:, 2]),
        ):
            if len(places_m):
                news[kind] = spans(into(look.pose, places_m), heights_m, self.cell_m, kind, None)
        at = np.full(len(old), -1)
        same = np.zeros(len(old), bool)
        for new in (new for new in news.values() if len(new)):
            twin = twins(old, new)
            at, same = np.maximum(at, twin), same | covered(old, new, twin)
        gone: Flags = np.zeros(len(old), bool)
        if clears and not same.all():
            gone = self._empty(look, sight, np.flatnonzero(~same), at >= 0)
            gone |= orphans(old, gone, things)
        self._own(look, things)
        gone |= self._drifted(look, things) & (at < 0)

        merged = (at >= 0) & ~gone
        kept = self._before_owner(old, things, at) if look.remembers else None
        if kept is not None:
            merged &= ~kept
        for kind, new in news.items():
            if len(parts := np.flatnonzero(merged & ~same & (old["kind"] == kind))):
                np.minimum.at(new["low_m"], at[parts], old["low_m"][parts])
                np.maximum.at(new["high_m"], at[parts], old["high_m"][parts])
            new["camera"], new["frame"] = look.camera, look.frame
            new["seen_s"], new["driven_m"] = self.odometer.time_s, self.odometer.driven_m
        # The oldest are first, and are the ones to go if there are too many.
        self.marks = joined(old.compress(~merged & ~gone), *news.values())[-MOST_MARKS:]
        emptied_m: Floats = old["place_m"][gone]
        return emptied_m

    def _tall_near(self, look: Look) -> Flags:
        marks = self.marks
        places_m = out_of(look.pose, marks["place_m"])
        ranges_m = np.hypot(*places_m.T)
        lowest_m = look.view.height_m + ranges_m * math.tan(look.view.elevations_rad[0])
        things = marks["kind"] == MarkKind.THING
        shown = things & (ranges_m < _NEAR_M) & (marks["high_m"] > lowest_m)
        return _shaded(look.view, places_m[shown], np.full(shown.sum(), self.cell_m))

    def _empty(self, look: Look, sight: Sight, asked: Ints, twinned: Flags) -> Flags:
        """Which marks are gone. Of those that are seen again, it takes off what is now empty."""
        marks, gone = self.marks, np.zeros(len(self.marks), bool)
        places_m = out_of(look.pose, marks["place_m"][asked])
        ahead = (
            np.abs(np.arctan2(places_m[:, 1], places_m[:, 0])) < look.view.bearings_rad[-1] + 0.1
        )
        asked, places_m = asked[ahead], places_m[ahead]
        if ((kinds := marks["kind"][asked]) != MarkKind.THING).any():
            edge, guess = kinds == MarkKind.DROP, kinds == MarkKind.TOO_NEAR
            gone[asked[edge]] = sight.shows_floor(places_m[edge])
            gone[asked[guess]] = sight.shows_way(places_m[guess])
            asked, places_m = asked[~edge & ~guess], places_m[~edge & ~guess]
        if not len(asked):
            return gone
        moved = marks["driven_m"][asked] != self.odometer.driven_m
        found = sight.emptiness(places_m, marks["low_m"][asked], marks["high_m"][asked], moved)
        gone[asked] = found.gone
        again = twinned[asked]
        marks["low_m"][asked[again]] = found.low_m[again]
        marks["high_m"][asked[again]] = found.high_m[again]
        return gone

    def _clear_swept(self, look: Look, sight: Sight) -> None:
        """Of the lidars' marks that their last sweeps did not show again."""
        swept, view = self.swept, look.view
        asked = np.flatnonzero(swept["frame"] == 0)
        x, y = (places_m := out_of(look.pose, swept["place_m"][asked])).T
        ahead = np.abs(np.arctan2(y, x)) < view.bearings_rad[-1]
        ahead &= np.hypot(x, y) < view.config.max_range_m
        if not len(asked := asked[ahead]):
            return
        places_m, low_m, high_m = places_m[ahead], swept["low_m"][asked], swept["high_m"][asked]
        if (gone := sight.shows_gone(places_m, low_m, high_m)).any():
            # What stood there may have left its base behind, as a load leaves its pallet.
            base = sight.shows_gone(places_m, low_m, np.minimum(high_m, low_m + _BASE_M))
            self.swept = np.delete(
                swept, asked[gone & (base | (swept["stood_s"][asked] < PASSING_S))]
            )

    def _renew_swept(self) -> None:
        """However long a mover stands, what a lidar sees of it is only passing. What stood there
        before it walked up is not."""
        swept = self.swept
        if not (movers := [b for b in self.bodies.all if b.moves and b.believed and not b.vacated]):
            return
        stood = np.flatnonzero((swept["stood_s"] > PASSING_S / 4) & (swept["frame"] == 1))
        stood = stood[swept["attached"][stood] > 0]
        inside = _within(movers, swept["place_m"][stood])
        walkers = np.array([[body.walked_m > _WALKED_M] for body in movers])
        inside &= ~walkers | (swept["stood_s"][stood] < PASSING_S)
        if len(theirs := stood[inside.any(0)]):
            swept["stood_s"][theirs] = 0
            self.swept = swept[:]  # A new array tells the GPU's copy that it is out of date.

    def _drifted(self, look: Look, new: Marks) -> Flags:
        """The top of a wall leaves the view while it is still far away, and odometry then carries
        its marks into the aisle. They go where drift can explain their way from the wall. What
        hung free when it was seen is no such top."""
        old, drifted = self.marks, np.zeros(len(self.marks), bool)
        driven_m = self.odometer.driven_m - old["driven_m"]
        tops = (old["low_m"] > look.view.height_m) & (old["attached"] > 0)
        if not len(asked := np.flatnonzero(tops & (driven_m > 1))):
            return drifted
        if len(walls_m := new["place_m"][tall(new) & (new["owner"] == NOBODY)]):
            apart_m = KDTree(walls_m).query(old["place_m"][asked], distance_upper_bound=0.5)[0]
            drifted[asked] = apart_m < self.cell_m + _DRIFT * driven_m[asked]
        return drifted

    def _own(self, look: Look, new: Marks) -> None:
        """Gives each mover its marks: the tall ones within it, and the low ones right by those.
        A box at a person's feet is not theirs."""
        movers = [
            body
            for body in self.bodies.all
            if body.moves and body.by_depth and body.believed and not body.vacated
        ]
        if not (movers and len(new)):
            return
        inside = _within(movers, new["place_m"])
        cells, highs_m, owners = new["cell"], new["high_m"], new["owner"]
        camera_m = look.pose[:2, 2].tolist()
        for number in np.flatnonzero(inside.any(1)).tolist():
            body, (within,) = movers[number], inside[number].nonzero()
            tops_m = highs_m[within]
            if body.frame == look.frame:
                body.tall_m = min(0.6 * float(tops_m.max()), 0.55)
            high = tops_m >= body.tall_m
            if not high.all():
                within = within[high | short_beside(cells[within], high)]
            owners[within] = body.id
            range_m = math.dist(body.place_m.tolist(), camera_m) - body.radius_m
            if len(within) and range_m < TOO_CLOSE_M:  # Depth sees whom the model no longer knows.
                body.seen_s = self.odometer.time_s

    def _before_owner(self, old: Marks, new: Marks, at: Ints) -> Flags | None:
        """The marks that stood in a cell before a mover walked up to it, and so are not theirs."""
        walkers = [body.id for body in self.bodies.all if body.walked_m > _WALKED_M]
        if not (walkers and len(new)):
            return None
        still = (old["owner"] == NOBODY) & (old["kind"] == MarkKind.THING) & (at >= 0)
        theirs: Flags = still & (new["owner"][at * still, None] == walkers).any(1)
        return theirs

    def _release_owned(self, look: Look) -> None:
        marks = self.marks
        owned = np.flatnonzero((marks["owner"] != NOBODY) & (marks["frame"] != look.frame))
        if not len(owned):
            return
        going = np.zeros(len(marks), bool)
        going[owned] = True
        if movers := [body for body in self.bodies.all if body.moves and not body.vacated]:
            ids, radii_m = np.array([(body.id, body.radius_m) for body in movers]).T
            own, owner = np.nonzero(marks["owner"][owned, None] == ids)
            apart_m = np.hypot(*(marks["place_m"][owned[own]] - places_of(movers)[owner]).T)
            going[owned[own]] = apart_m > radii_m[owner] + _FROM_OWNER_M
        self.marks = marks.compress(~going)


def _within(bodies: Sequence[Body], places_m: Floats) -> Flags:
    """Bodies x places."""
    (x, y), (body_x, body_y) = places_m.T.copy(), places_of(bodies).T[..., None]
    reach_m = np.array([[body.radius_m + _WITH_OWNER_M] for body in bodies])
    inside: Flags = (x - body_x) ** 2 + (y - body_y) ** 2 < reach_m**2
    return inside


def _recall_of(body: Body, look: Look) -> Recall:
    if body.frame == look.frame:
        return Recall.SEEN
    return Recall.REMEMBERED if body.best_score >= _SURE_SCORE else Recall.UNSURE


def _shaded(view: View, places_m: Floats, radii_m: Floats) -> Flags:
    """Which of the view's bearings meet one of these circles."""
    bearings_rad = np.arctan2(places_m[:, 1], places_m[:, 0])
    halves_rad = np.arcsin(np.minimum(radii_m / np.maximum(np.hypot(*places_m.T), 1e-6), 1))
    starts, ends = np.searchsorted(view.bearings_rad, bearings_rad + halves_rad * [[-1], [1]])
    size = len(view.bearings_rad) + 1
    depth = np.cumsum(np.bincount(starts, minlength=size) - np.bincount(ends, minlength=size))
    return depth[:-1] > 0


def _disc(radius_m: float, cell_m: float) -> Floats:
    return _unit_disc(min(round(4 * radius_m / cell_m), 400)) * cell_m


@lru_cache(maxsize=64)
def _unit_disc(quarters: int) -> Floats:
    """The offsets of the cells within a radius that is given in quarters of a cell."""
    steps = np.arange(-(quarters // 4), quarters // 4 + 1.0)
    offsets = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
    within: Floats = offsets[np.hypot(*offsets.T) <= quarters / 4]
    return within
