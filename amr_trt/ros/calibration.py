"""A calibration file as the `CameraInfo` that it stands for."""

import math
from pathlib import Path

import numpy as np
from sensor_msgs.msg import CameraInfo

from amr_trt.core.errors import UserError
from amr_trt.core.options import Option, read_yaml
from amr_trt.scene.lens import read_calibration

_UNTURNED = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)


def calibration_message(file: str, rectified: bool) -> CameraInfo:
    """With an empty header. A `rectified` image has no distortion left for its reader to undo."""
    path = Path(file).expanduser()
    info, content = read_calibration(path, rectified), read_yaml(path)

    def matrix(key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        section = content.get(key) or []
        data = section.get("data") if isinstance(section, dict) else section
        numbers = tuple(Option(float, (), many=True).check(data, f"{path}: `{key}.data`"))
        if any(numbers) and (len(numbers) != len(default) or not all(map(math.isfinite, numbers))):
            raise UserError(f"{path}: `{key}.data` needs {len(default)} numbers. Correct it.")
        return numbers if any(numbers) else default

    message = CameraInfo(width=info.width, height=info.height)
    if rectified:
        message.distortion_model, message.d = "plumb_bob", [0.0] * 5
        message.k, message.r, message.p = (
            (*info.p[:3], *info.p[4:7], *info.p[8:11]),
            _UNTURNED,
            info.p,
        )
    else:
        message.distortion_model, message.d, message.k = info.distortion_model, info.d, info.k
        message.r = matrix("rectification_matrix", _UNTURNED)
        beside_zeros = np.pad(np.reshape(info.k, (3, 3)), ((0, 0), (0, 1)))
        message.p = matrix("projection_matrix", tuple(beside_zeros.ravel().tolist()))
    return message
