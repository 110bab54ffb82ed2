"""A scene's records as messages. Those of every frame are packed as bytes, which is faster."""

import math
from typing import Any

import numpy as np
from geometry_msgs.msg import Point, TransformStamped
from visualization_msgs.msg import Marker, MarkerArray

from amr_trt.core.cdr import CdrWriter
from amr_trt.scene.records import Floats, Grid, Objects, Scan, Transform
from amr_trt.sensors.lidar.messages import POINT, pack_cloud
from amr_trt.tasks.boxes.messages import pack_3d

_COLOURS = {
    "lidar": (0.2, 0.6, 1.0, 0.5),
    "depth": (0.1, 0.8, 0.3, 0.5),
    "ground": (1.0, 0.6, 0.0, 0.5),
}
_WHITE = (1.0, 1.0, 1.0, 1.0)
_LEAST_M = 0.05  # RViz refuses a scale of 0.
_STILL_MPS = 0.1

Triple = tuple[float, float, float]


def pack_objects(objects: Objects, stamp_ns: int) -> bytes:
    """As a `vision_msgs/Detection3DArray`."""
    columns = (objects.scores, objects.ids, objects.centres_m, objects.sizes_m)
    rows = list(zip(objects.labels, *(column.tolist() for column in columns), strict=True))
    return pack_3d(stamp_ns, objects.frame_id, rows)


_MOVING_POINT = *POINT, "vx", "vy", "vz", "id"


def stamped(message: Any, stamp_ns: int, frame_id: str) -> Any:
    header = message.header
    header.stamp.sec, header.stamp.nanosec = divmod(stamp_ns, 10**9)
    header.frame_id = frame_id
    return message


def pack_scan(scan: Scan, stamp_ns: int) -> bytes:
    """As a `sensor_msgs/LaserScan`, with no times and no intensities."""
    writer, count = CdrWriter().header(stamp_ns, scan.frame_id), len(scan.ranges_m)
    writer.numbers("3f", scan.angle_min_rad, -scan.angle_min_rad, scan.angle_step_rad)
    writer.numbers("4fI", 0, 0, scan.range_min_m, scan.range_max_m, count)
    return writer.finish() + scan.ranges_m.astype("<f4").tobytes() + bytes(4)


def pack_grid(grid: Grid, stamp_ns: int) -> bytes:
    """As a `nav_msgs/OccupancyGrid`, whose `map_load_time` is its stamp."""
    writer, (height, width) = CdrWriter().header(stamp_ns, grid.frame_id), grid.cells.shape
    writer.numbers("iIfII", *divmod(stamp_ns, 10**9), grid.resolution_m, width, height)
    return writer.numbers("7d", *grid.origin_m, 0, 0, 0, 1).finish(grid.cells.ravel().view("u1"))


def velocities_message(objects: Objects, velocities_mps: Floats, stamp_ns: int) -> bytes:
    """Detection3D has no field for a velocity, so they go out as a radar's do."""
    points = np.empty((len(objects.ids), 7), np.float32)
    points[:, :3], points[:, 3:6] = objects.centres_m, velocities_mps
    points.view(np.int32)[:, 6] = objects.ids
    known = np.isfinite(points[:, :6]).all(1)
    return pack_cloud(points[known], stamp_ns, objects.frame_id, _MOVING_POINT)


def transform_message(transform: Transform, stamp_ns: int) -> TransformStamped:
    message = stamped(TransformStamped(child_frame_id=transform.child), stamp_ns, transform.parent)
    t, q = message.transform.translation, message.transform.rotation
    t.x, t.y, t.z = map(float, transform.translation_m)  # A message takes no integers here.
    q.x, q.y, q.z, q.w = map(float, transform.rotation)
    return message


def markers_message(objects: Objects, stamp_ns: int) -> MarkerArray:
    markers = [stamped(Marker(action=Marker.DELETEALL), stamp_ns, objects.frame_id)]

    def add(kind: int, at: Triple, scale: Triple, colour: tuple[float, ...]) -> Marker:
        marker = stamped(Marker(id=len(markers), type=kind), stamp_ns, objects.frame_id)
        position, size, paint = marker.pose.position, marker.scale, marker.color
        position.x, position.y, position.z = at
        size.x, size.y, size.z = scale
        paint.r, paint.g, paint.b, paint.a = colour
        marker.lifetime.sec = 1  # So that a dead pipeline leaves no picture behind.
        markers.append(marker)
        return marker

    for row, (label, source) in enumerate(zip(objects.labels, objects.sources, strict=True)):
        if source not in _COLOURS:
            continue
        x, y, z = objects.centres_m[row].tolist()
        length, width, height = objects.sizes_m[row].clip(_LEAST_M).tolist()
        add(Marker.CUBE, (x, y, z), (length, width, height), _COLOURS[source])
        caption = add(Marker.TEXT_VIEW_FACING, (x, y, z + height), (0.0, 0.0, 0.2), _WHITE)
        name = label if objects.ids[row] < 0 else f"{label}#{objects.ids[row]}"
        caption.text = f"{name}\n{objects.ranges_m[row]:.1f}m"
        if objects.velocities_mps is not None:
            vx, vy, vz = objects.velocities_mps[row].tolist()
            if math.hypot(vx, vy, vz) > _STILL_MPS:
                arrow = add(Marker.ARROW, (x, y, z), (0.04, 0.1, 0.0), _WHITE)
                arrow.points = [Point(), Point(x=vx, y=vy, z=vz)]
    return MarkerArray(markers=markers)
