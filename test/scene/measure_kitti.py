"""Prints how many of KITTI's cars and people `amr-trt replay` places within 0.5 m of their label.

    measure_kitti.py DATA/lidar/kitti NEW_FOLDER [flags of replay]

It counts those that are detected, within 30 m, and at most partly hidden.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from amr_trt.scene.lens import CameraInfo
from amr_trt.scene.records import Transform
from replay.drives import camera_info, transforms
from support.bags import START_NS, TYPES, Entry, image_message, write_bag
from support.lidars import cloud_bytes
from support.scenes import BASE

LIDAR = Transform(BASE, "lidar", (0.0, 0.0, 1.73), (0.0, 0.0, 0.0, 1.0))
NAMES = dict.fromkeys(("Car", "Van", "Truck"), ("car", "truck", "bus"))
NAMES |= dict.fromkeys(("Pedestrian", "Person_sitting", "Cyclist"), ("person",))


class RoadFrame:
    def __init__(self, folder, name):
        def table(kind):
            return [line.split() for line in (folder / kind / f"{name}.txt").open() if line.strip()]

        values = {key: np.array(rest, float).reshape(3, -1) for key, *rest in table("calib")}
        self.picture = cv2.imread(str(folder / f"image_2/{name}.png"))
        self.points = np.fromfile(folder / f"velodyne/{name}.bin", [(k, "f4") for k in "xyzi"])
        self.labels = [(n, np.array(rest, float)) for n, *rest in table("label_2") if n in NAMES]
        # From the base frame to that of the labels.
        self._to_labels = values["R0_rect:"] @ values["Tr_velo_to_cam:"]
        (turn, shift), (k, offset) = (np.split(m, [3], 1) for m in (self._to_labels, values["P2:"]))
        shift -= turn[:, 2:] * LIDAR.translation_m[2]
        place = -turn.T @ (shift + np.linalg.solve(k, offset))
        rotation = Rotation.from_matrix(turn.T).as_quat()
        self.mount = Transform(BASE, "camera", (*place.ravel().tolist(),), (*rotation.tolist(),))
        p = np.pad(k, ((0, 0), (0, 1)))
        size = self.picture.shape[1::-1]
        self.info = CameraInfo(*size, (*k.flat,), (), "plumb_bob", (*p.flat,), "camera")

    def errors_m(self, detections):
        """From each centre to its labelled box, for detections as a replay stores them."""
        for name, (_, hidden, _, *box, height, width, length, x, y, z, yaw) in self.labels:
            ours = [each for each in detections if each["label"] in NAMES[name]]
            best = max(ours, key=lambda each: _overlap(each["box"], box), default=None)
            if best and _overlap(best["box"], box) >= 0.5 and hidden < 2 and np.hypot(x, z) <= 30:
                centre = self._to_labels @ [*(best["centre_m"] or [np.nan] * 3), 1]
                own = Rotation.from_euler("y", -yaw).apply(centre - (x, y - height / 2, z))
                yield np.linalg.norm((np.abs(own) - np.array([length, height, width]) / 2).clip(0))


def road_frames(folder):
    return [RoadFrame(folder, path.stem) for path in sorted(folder.glob("calib/*.txt"))]


def _overlap(a, b):
    common = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return common / (sum((c[2] - c[0]) * (c[3] - c[1]) for c in (a, b)) - common)


def _entries(frames):
    for number, mount in enumerate((frames[0].mount, LIDAR)):
        yield Entry("/tf_static", START_NS + number, transforms(mount, 0))
    for number, frame in enumerate(frames, 1):
        ns = START_NS + number * 10**8
        yield Entry("/camera/camera_info", ns, camera_info(frame.info, ns))
        yield Entry("/camera/image", ns + 1, image_message(frame.picture, ns))
        cloud = TYPES.deserialize_cdr(cloud_bytes(frame.points, ns), "sensor_msgs/msg/PointCloud2")
        yield Entry("/points", ns + 3 * 10**7, cloud)


def main(folder, out, *flags):
    by_calibration, errors_m = defaultdict(list), []
    for frame in road_frames(Path(folder)):
        by_calibration[frame.mount].append(frame)
    Path(out).mkdir()
    for number, frames in enumerate(by_calibration.values()):
        bag, run = write_bag(f"{out}/bag{number}", _entries(frames)), Path(f"{out}/run{number}")
        command = ["replay", bag, "--out", run, "--score", "0.5", "--detections-3d", *flags]
        subprocess.run([sys.executable, "-m", "amr_trt", *command, "--odom-frame="], check=True)
        for frame, line in zip(frames, (run / "detections.jsonl").open(), strict=True):
            errors_m += frame.errors_m(json.loads(line)["detections"])
    print(f"{sum(error <= 0.5 for error in errors_m)} of {len(errors_m)} are within 0.5 m.")


if __name__ == "__main__":
    main(*sys.argv[1:])
