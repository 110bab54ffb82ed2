"""One camera's part in the memory: the cells that Nav2 should mark, and the rays that may clear."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from amr_trt.core.errors import FrameError
from amr_trt.core.health import Fault
from amr_trt.scene.bodies import Found
from amr_trt.scene.depth import Depth
from amr_trt.scene.depth_kernels import DepthKernels
from amr_trt.scene.depth_samples import Rays
from amr_trt.scene.feet import wrapped
from amr_trt.scene.footprint import Footprint
from amr_trt.scene.marks import MarkKind
from amr_trt.scene.memory import Look, Memory
from amr_trt.scene.odometer import flattened, into, out_of
from amr_trt.scene.records import MARK_HEIGHT_M, Blindness, Floats, Obstacles, Recall
from amr_trt.scene.sight import TOO_NEAR_M, Sight, on_bearings
from amr_trt.scene.view import View

_LEAST_REACH_M = 10.0  # A planner that forgot a blocked aisle sooner would keep turning back to it.
_RING = on_bearings(np.linspace(-np.pi, np.pi, 2048, endpoint=False), np.full(2048, 30.0))
_SENT_AGAIN = 10  # Frames. A costmap reads only some of the clouds.
_USUAL_DEPTH_M = 0.03, 100.0
_UNITS = "16UC1 must be in millimetres, 32FC1 in metres, and the camera's pose in metres."
_MODEL_UNITS = "The depth model's metres must be true for this lens, and so must the camera's pose."


class ObstacleMap:
    """For one view."""

    def __init__(self, view: View, footprint: Footprint) -> None:
        self._view, self._footprint, config = view, footprint, view.config
        self._base_from_level = flattened(view.base_from_level)
        self._rays: Rays | None = None
        self._emptied: deque[Floats] = deque(maxlen=_SENT_AGAIN)
        self._faces_drop = False
        if config.obstacles and not (config.has_depth or view.floor_spans_m.any()):
            raise FrameError(
                f"The camera sees no floor within {config.max_range_m:g} m, so boxes have no "
                "range. Check its pose, raise `max_range_m`, or use `depth`."
            )
        # Nav2 draws a ray as a line of cells, and one for each bearing would leave some out.
        bearings = (view.bearings_rad[:, None] + np.array([-0.25, 0.25]) * view.step_rad).ravel()
        self._directions = on_bearings(bearings, np.ones(len(bearings)))
        self._ring_m = self._for_sensor(_RING)
        outline_m = out_of(self._base_from_level, footprint.corners_m)[:, 0]
        self._on_robot_m = footprint.reach_m + math.hypot(*self._base_from_level[:2, 2]) + 0.1
        self.behind_m, self.ahead_m = max(-outline_m.min(), 0), max(outline_m.max(), 0)

    def read(self, depth: Depth, look: Look, kernels: DepthKernels | None) -> Sight:
        if self._rays is None or self._rays.shape != depth.values.shape:
            self._rays = Rays(self._view, depth.values.shape)
        return Sight(self._rays, depth, look.pose, kernels)

    def check_depth(self, sight: Sight, memory: Memory, look: Look) -> None:
        """Raises for depth that shows nothing or is not to scale, unless the memory explains it."""
        units = _MODEL_UNITS if self._view.config.depth_model else _UNITS
        if sight.usual_m and not _USUAL_DEPTH_M[0] < sight.usual_m < _USUAL_DEPTH_M[1]:
            raise Blindness(Fault.BAD_SCALE, f"Most depth reads {sight.usual_m:.3g} m. {units}")
        if sight.all_holes and not memory.is_walled_in(look):
            raise Blindness(
                Fault.BAD_DEPTH, "Depth is all holes. Check that nothing covers the camera."
            )
        if scale := sight.scale:
            kind = MarkKind.DROP if scale > 1 else MarkKind.THING
            met = memory.explains(look, kind, self._nearest_m()).mean() > 0.5
            if not (met or (self._faces_drop and scale > 1)):
                raise Blindness(
                    Fault.BAD_SCALE,
                    f"The floor in depth is {scale:.3g} times as far as the camera's height puts "
                    f"it. {units} If they are, the robot faces a drop or a table: move it away.",
                )

    def measure(
        self,
        memory: Memory,
        look: Look,
        founds: Sequence[Found] | None,
        sight: Sight | None,
        emptied_m: Floats,
    ) -> Obstacles:
        """After the memory has learnt the frame. With no `founds`, the picture shows nothing."""
        view, config = self._view, self._view.config
        points_m, recalls = memory.recall(look, max(config.max_range_m, _LEAST_REACH_M))
        clear_m = self._clear_m(founds, sight)
        self._faces_drop = bool(sight and len(sight.unseen_edges_rad))
        if sight and self._faces_drop:
            bearings = view.bearing_index(sight.unseen_edges_rad)
            unknown = ~memory.explains(look, MarkKind.DROP, self._nearest_m())[bearings]
            edges_rad = sight.unseen_edges_rad[unknown][::8]  # It may be right before the wheels.
            points_m = np.vstack([points_m, on_bearings(edges_rad, np.array([TOO_NEAR_M]))])
            recalls = np.append(recalls, np.full(len(edges_rad), Recall.SEEN))
        shows = clear_m.any() or Recall.SEEN.value in recalls or self._faces_drop
        if not (shows or (sight and sight.walled) or memory.is_walled_in(look)):
            raise Blindness(
                Fault.NO_VIEW,
                "The frame shows neither an obstacle nor free floor. Check that nothing is in "
                "the camera's way, and its pose.",
            )

        # A ray ends at a hole. But a costmap that is only cleared by rays must also lose the marks
        # that were seen to be empty beyond it.
        self._emptied.append(emptied_m)
        if shows and any(map(len, self._emptied)):
            x, y = out_of(look.pose, np.concatenate(self._emptied)).T
            bearings_rad = np.arctan2(y, x)
            within = np.abs(bearings_rad) <= view.bearings_rad[-1]
            reach_m = np.minimum(np.hypot(x, y) + 2 * config.resolution_m, config.max_range_m)
            np.maximum.at(clear_m, view.bearing_index(bearings_rad), reach_m * within)

        lengths_m = clear_m.repeat(2)
        ends_m = (self._directions * lengths_m[:, None]).compress(lengths_m > 0, 0)
        if (np.hypot(points_m[:, 0], points_m[:, 1]) < self._on_robot_m).any():
            outside_m = self._footprint.pushed_out(into(self._base_from_level, points_m))
            points_m = out_of(self._base_from_level, outside_m)
        points_m = self._for_sensor(points_m)
        # With a pose from parameters, TF may not know the optical frame.
        frame_id = view.level.child if config.camera_xyz_m else view.frame_id
        return Obstacles(frame_id, points_m, recalls, self._for_sensor(ends_m), self._ring_m)

    def _clear_m(self, founds: Sequence[Found] | None, sight: Sight | None) -> Floats:
        """With no depth, a bearing is clear as far as a foot on it would be seen."""
        view = self._view
        clear_m = sight.clear_m.copy() if sight else view.floor_spans_m[:, 1] * (founds is not None)
        for found in (found for found in founds or () if found.marked):
            turns_rad = np.abs(wrapped(view.bearings_rad - found.bearing_rad))
            free_m = 0 if found.cut else found.distance_m * (1 - math.sin(found.half_rad))
            hidden = turns_rad <= found.half_rad + view.step_rad
            np.minimum(clear_m, free_m, out=clear_m, where=hidden)
        return clear_m

    def _nearest_m(self) -> float:
        """A little beyond where the view of the floor begins."""
        return 1.5 * float(self._view.floor_spans_m[:, 0].max())

    def _for_sensor(self, places_m: Floats) -> Floats:
        view, points = self._view, np.zeros((len(places_m), 3), np.float32)
        points[:, :2] = places_m
        if view.config.camera_xyz_m:
            return points
        points[:, 2] = MARK_HEIGHT_M - view.height_m
        return points @ view.rotation.astype(np.float32)
