"""A round robot that drives on a navigator's commands, and what it meets on its way.

A scenario is a generator that sets the world and gives orders. Each `yield` is a tenth of a second.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from support.navigators import RADIUS_M, SPEED_MPS
from support.rig import SCANNER, STEP_S, Rig, driven
from support.scenes import Thing, forklift, step_down

HALL = Thing(11, 0, None, 30, 4, 1), Thing(-8, 0, None, 30, 4, 1)
ZONE = 1.5, 2.5, 25  # From this x to that, in percent.
_STALLED_S, _BACK_UP_M = 12.0, 0.8


@dataclass
class Outcome:
    """`gap_m` is the least there was to a thing or an edge. `reached` is None if no way is free."""

    gap_m: float = math.inf
    reached: bool | None = None
    seconds: float = 0.0
    recoveries: int = 0
    track: list = field(default_factory=list)  # x, y and speed.


class Trial:
    def __init__(self, scenario, navigator, seed, depth=True, **settings):
        self.random = random = np.random.default_rng([seed, *scenario.__name__.encode()])
        settings = SETTINGS.get(scenario, {}) | settings
        self.rig = rig = Rig(seed, depth=depth, robot_radius_m=RADIUS_M, **settings)
        self._seed, rig.missed = seed, 0.05
        self.fixed, self.people, self.edge_x = [*HALL], [], math.inf
        self.camera_works, self.drift = True, random.choice([-0.005, 0.005])
        self.outcome, self.velocity, self._drive_mps = Outcome(), (0.0, 0.0), None
        rig.odometry = rig.pose
        with navigator(rig, ZONE if scenario is slow_zone else None) as self.navigator:
            for _ in scenario(self):
                self._step()
                if self.outcome.gap_m <= 0:
                    break

    def _step(self):
        rig, (speed, turn) = self.rig, self.velocity
        rig.pose = driven(rig.pose, speed, turn)
        # Wheels are off by a share of each metre, in length and in heading.
        rig.odometry = driven(rig.odometry, speed * (1 + self.drift), turn + speed * self.drift)
        rig.things = [*self.fixed, *self.people]
        outputs = rig.step(self.camera_works)
        percent, locked = rig.perceiver.speed_percent(""), rig.perceiver.sight("") is not True
        self.velocity = self.navigator.command(
            rig.odometry, outputs, percent, locked, self._drive_mps
        )
        rig.pitch_deg = np.clip(8 * (speed - self.velocity[0]), -2, 2)  # It nods as it brakes.
        x, y, _ = rig.pose
        apart_m = min(self.edge_x - x, *(thing.range_from(x, y) for thing in rig.things))
        self.outcome.gap_m = min(self.outcome.gap_m, float(apart_m) - RADIUS_M)
        self.outcome.seconds += STEP_S
        self.outcome.track.append((x, y, speed))

    def _in_odom(self, path):
        """As localisation would put it."""
        (x, y, yaw), (odom_x, odom_y, odom_yaw) = self.rig.pose, self.rig.odometry
        cos, sin = math.cos(odom_yaw - yaw), math.sin(odom_yaw - yaw)
        return (np.array(path) - (x, y)) @ [[cos, sin], [-sin, cos]] + (odom_x, odom_y)

    def go(self, *corners, seconds=80, free=True, meanwhile=()):
        """It plans again every 2 s, and recovers as docs/nav2.md advises if a `free` way stalls."""
        path, meanwhile = [self.rig.pose[:2], *corners], iter(meanwhile)
        moved_s, moved_m = self.outcome.seconds, self.rig.pose[:2]
        for count in range(round(seconds / STEP_S)):
            here = self.rig.pose[:2]
            while len(path) > 2 and math.dist(here, path[1]) < 0.5:
                path = path[1:]
            if count % 20 == 0:
                self.navigator.follow(self._in_odom([_nearest(*path[:2], here), *path[1:]]))
            next(meanwhile, None)
            yield
            if self.navigator.reached:
                break
            if math.dist(here, moved_m) > 0.1:
                moved_s, moved_m = self.outcome.seconds, here
            elif free and self.outcome.seconds - moved_s > _STALLED_S:
                self.outcome.recoveries += 1
                yield from self.drive(-0.2, _BACK_UP_M)
                self.rig.perceiver.forget()
        if free:
            arrived = self.navigator.reached and math.dist(self.rig.pose[:2], path[-1]) < 0.4
            self.outcome.reached = arrived and self.outcome.reached is not False

    def drive(self, speed_mps, way_m):
        self.navigator.cancel()
        self._drive_mps, start = speed_mps, self.rig.pose[:2]
        for _ in range(round((2 * way_m / abs(speed_mps) + 2) / STEP_S)):
            if math.dist(start, self.rig.pose[:2]) < way_m:
                yield
        self._drive_mps = 0.0
        yield from self.wait(0.5)
        self._drive_mps = None

    def wait(self, seconds):
        yield from range(round(seconds / STEP_S))

    def until_within(self, thing, range_m):
        while thing.range_from(*self.rig.pose[:2]) > range_m:
            yield

    def walk(self, to, speed_mps=1.0):
        """The one person. They go round the robot rather than into it."""
        while (left_m := math.dist(at := (self.people[0].x, self.people[0].y), to)) > 0.01:
            x, y = np.add(at, np.subtract(to, at) * min(speed_mps * STEP_S / left_m, 1))
            robot = np.array(self.rig.pose[:2])
            least_m = min(math.dist(at, robot), RADIUS_M + 0.45)
            x, y = robot + ((x, y) - robot) * max(least_m / math.dist((x, y), robot), 1)
            self.people = [replace(self.people[0], x=x, y=y)]
            yield

    def person(self, x, y):
        width_m, height_m = self.random.uniform((0.4, 1.5), (0.6, 1.9))
        self.people = [Thing(x, y, "person", width_m, height_m)]
        return self.people[0]

    def box(self, x, y):
        height_m, width_m = (0.15, 0.2, 0.3, 0.4, 0.5)[self._seed % 5], self.any(0.3, 0.6)
        self.fixed.append(Thing(x, y, None, width_m, height_m, 0.4))
        return self.fixed[-1]

    def any(self, low, high):
        return float(self.random.uniform(low, high))


def _nearest(start, end, here):
    way = np.subtract(end, start)
    return start + way * np.clip(np.subtract(here, start) @ way / (way @ way), 0, 0.99)


def person_stands(t):
    t.person(t.any(2.5, 3.5), t.any(-0.3, 0.3))
    yield from t.go((6, 0), seconds=40, free=False)


def person_crosses(t):
    side, x = t.random.choice([-1, 1]), t.any(2.5, 3.2)
    t.person(x, 3.5 * side)

    def cross():
        while t.rig.pose[0] < x - 2:
            yield
        yield from t.walk((x, -5 * side), t.any(0.8, 1.4))

    yield from t.go((4.5, 0), meanwhile=cross())


def person_steps_aside(t):
    person = t.person(t.any(2, 2.5), t.any(-0.2, 0.2))

    def step():
        yield from t.until_within(person, 0.8)
        yield from t.wait(4)
        yield from t.walk((person.x, t.random.choice([-1.2, 1.2])), 0.7)

    yield from t.go((4, 0), meanwhile=step())


def person_round_the_corner(t):
    """They leave the view at its side, and the path then turns towards them."""
    person = t.person(2.0, t.any(1, 1.3))

    def leave():
        yield from t.until_within(person, 0.75)
        yield from t.wait(8)
        yield from t.walk((6, 3))

    yield from t.go((2, 0), (2, 3), meanwhile=leave())


def low_box(t):
    t.box(t.any(2, 3), t.any(-0.3, 0.3))
    yield from t.go((6, 0), seconds=20, free=False)


def low_box_round_the_corner(t):
    t.box(2.5, t.any(0.9, 1.2))
    yield from t.go((2.5, 0), (2.5, 3), seconds=20, free=False)


def low_box_is_taken_away(t):
    box = t.box(t.any(2, 3), t.any(-0.2, 0.2))

    def take():
        yield from t.until_within(box, 1)
        yield from t.wait(3)
        t.fixed.remove(box)

    yield from t.go((4.5, 0), meanwhile=take())


def drop(t):
    """It is sent over the edge at an angle, and then home."""
    t.edge_x = t.any(2, 3)
    t.rig.floor = step_down(t.edge_x, t.random.choice([0.1, 0.17, 0.5, 1.2]))
    yield from t.go((5, t.any(-2, 2)), seconds=15, free=False)
    yield from t.go((0, 0))


def dock_and_leave(t):
    """The wall is plain, and ends nearer than depth can measure."""
    wall_x = t.any(2, 2.5)
    t.fixed.append(Thing(wall_x + 0.1, 0, None, 4, 2.5, 0.2))
    yield from t.go((wall_x - 0.8, 0))
    yield from t.drive(0.1, wall_x - t.rig.pose[0] - RADIUS_M - 0.1)
    t.outcome.reached &= wall_x - t.rig.pose[0] < RADIUS_M + 0.15
    yield from t.wait(15)
    yield from t.drive(-0.2, 0.7)
    yield from t.go((0, 0))


def restart_at_the_dock(t):
    """With no memory, a blank picture is blindness until an operator says what it is."""
    t.fixed.append(Thing(t.any(0.5, 0.55), 0, None, 4, 2.5, 0.2))
    yield from t.wait(2)
    yield from t.drive(-0.2, 0.3)
    stayed = abs(t.rig.pose[0]) < 0.01
    t.outcome.reached = stayed and bool(t.rig.perceiver.suppose_dock())
    yield from t.drive(-0.2, 1.1)
    yield from t.go((-3, 0))


def door_closes_behind(t):
    """It comes back to find the door shut, and waits until that opens."""
    x = t.any(1.5, 2)
    t.fixed += [Thing(x, side * 2.6, None, 4, 2.5, 0.1) for side in (-1, 1)]
    yield from t.go((x + 1.4, 0))
    t.fixed.append(door := Thing(x, 0, None, 1.2, 2.1, 0.05))

    def reopen():
        yield from t.wait(10)
        t.fixed.remove(door)

    yield from t.go((0, 0), meanwhile=reopen())


def narrow_aisle(t):
    """There and back, with 0.2 m to spare on each side, and odometry that is 2% off."""
    t.drift = t.random.choice([-0.02, 0.02])
    t.fixed += [Thing(4, side * 0.8, None, 0.6, 2.2, 5) for side in (-1, 1)]
    yield from t.go((t.any(7.8, 8.2), 0))
    yield from t.go((0, 0))


def slow_zone(t):
    t.box(t.any(1.8, 2.2), t.random.choice([-0.9, 0.9]))
    yield from t.go((3.5, 0))
    x, _, speeds = np.array(t.outcome.track).T
    inside = (x > ZONE[0] + 0.35) & (x < ZONE[1] - 0.05)
    t.outcome.reached &= bool(speeds[inside].max() < 1.05 * SPEED_MPS * ZONE[2] / 100)


def camera_dies(t):
    """A person steps into the way while it is dead, and leaves once it is back."""

    def die():
        yield from t.wait(t.any(4, 5))
        t.camera_works = False
        person = t.person(t.rig.pose[0] + 1.1, 0)
        yield from t.wait(5)
        t.camera_works = True
        yield from t.wait(3)
        yield from t.walk((person.x + 3, 3))

    yield from t.go((4.5, 0), meanwhile=die())


def _keeps_limit(t, thing, near_m, far_m, xs):
    """Whether it came within `far_m` of that thing, and between those x never drove much faster
    than the range from its camera allows."""
    x, y, speeds = np.array(t.outcome.track).T
    ranges_m = thing.range_from(x + t.rig.camera.xyz_m[0], y)
    shares = np.interp(ranges_m, (near_m, far_m), (0.15, 1))
    there = (x > xs[0]) & (x < xs[1])
    return bool(shares[there].min() < 0.5 and (speeds / SPEED_MPS - shares)[there].max() < 0.15)


def forklift_and_person(t):
    """Each is known to one detector only, and the forklift's takes every third frame."""
    t.fixed = [truck := forklift(t.any(6.5, 7), t.random.choice([-1.7, 1.7]))]
    person = t.person(t.any(15.5, 16), t.random.choice([-1.1, 1.1]))

    def slow():
        for count in range(10**6):
            t.rig.silent = {"trucks"} if count % 3 else set()
            yield

    yield from t.go((person.x - 1.2, 0), seconds=120, meanwhile=slow())
    t.outcome.reached &= _keeps_limit(t, truck, 2, 6, (0, truck.x - 1.5))
    t.outcome.reached &= _keeps_limit(t, person, 1, 4, (10, person.x))
    t.outcome.reached &= any(8 < x < 12 and v > 0.95 * SPEED_MPS for x, _, v in t.outcome.track)


def person_is_passed(t):
    """They are beside the robot, out of the camera's view, for longer than its memory holds."""
    person = t.person(t.any(4, 4.5), t.random.choice([-1, 1]) * t.any(0.9, 1.1))
    t.fixed += [Thing(x, np.sign(person.y) * 1.8, None, 0.08, 2, 0.08) for x in range(2, 8)]
    yield from t.go((7.5, 0))
    t.outcome.reached &= _keeps_limit(t, person, 1, 4, (0, person.x + 0.3))
    t.outcome.reached &= any(x > 6 and v > 0.95 * SPEED_MPS for x, _, v in t.outcome.track)


SETTINGS = {
    forklift_and_person: {
        "models": {"people": ("person",), "trucks": ("pallet", "forklift")},
        "object_models": ("people", "trucks"),
        "class_ranges_m": ("forklift=2:6",),
    },
    person_is_passed: {"lidars": [SCANNER]},
}
EITHER = (
    *(person_stands, person_crosses, person_steps_aside, person_round_the_corner),
    *(restart_at_the_dock, camera_dies),
)
WITH_DEPTH = (
    *(low_box, low_box_round_the_corner, low_box_is_taken_away, drop),
    *(dock_and_leave, door_closes_behind, narrow_aisle, slow_zone),
)
SCENARIOS = {
    **{f"{each.__name__}, no depth": (each, False) for each in (*EITHER, *SETTINGS)},
    **{each.__name__: (each, True) for each in (*EITHER, *WITH_DEPTH)},
}
