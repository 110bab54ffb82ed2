"""Instance masks, poses and depth through the nodes."""

import numpy as np
import pytest
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from support import tasks
from support.robot import image_message
from support.tasks import depth_model, figures_model, shapes_model

PATIENT = {"timeout_s": 60.0, "max_age_s": 0.0, "frozen_s": 0.0, "covered_s": 0.0}
GREY = np.full((128, 192, 3), 102, np.uint8)


def test_depth_comes_as_floats_with_the_images_header(robot, tmp_path):
    robot.host({"model": depth_model(tmp_path, metric=True), "backend": "cpu", **PATIENT})
    robot.heard("depth_map", Image)
    image = robot.ask(robot.camera(), image_message(GREY), "depth_map")
    assert (image.encoding, image.height, image.width) == ("32FC1", 128, 192)
    np.testing.assert_allclose(np.frombuffer(image.data, np.float32), 4, atol=1e-3)


@pytest.mark.parametrize(
    ("make", "topic", "kind"),
    [(shapes_model, "instances", Image), (figures_model, "keypoints", Detection2DArray)],
)
def test_tracked_boxes_of_one_class_keep_their_details(robot, tmp_path, make, topic, kind):
    settings = {"track": True, "classes": ["pallet"], "mask_people": True}
    robot.host({"model": make(tmp_path), "backend": "cpu", **settings, **PATIENT})
    camera, overlays, _ = robot.camera(), robot.heard("overlay", Image), robot.heard(topic, kind)
    for _ in range(3):
        (box,) = robot.ask(camera, image_message(GREY)).detections
    details = robot.ask(camera, image_message(GREY), topic)
    if kind is Image:
        rows, columns = np.nonzero(np.reshape(details.data, (128, 192)) == 1)
        assert max(details.data) == 1 and (rows.mean(), columns.mean()) == (79.5, 79.5)
    else:
        assert [(one.id, len(one.results)) for one in details.detections] == [(box.id, 17)]
    assert box.id and robot.until(lambda: overlays)


def test_too_many_instances_are_warned_of_with_their_own_limit(robot, tmp_path):
    crowd = np.tile(tasks.OBJECTS[:1], (280, 1))
    outputs = tasks.shapes_outputs() | {"output0": tasks.table("end_to_end", crowd[:, :4], crowd)}
    robot.host({"model": tasks.exported(tmp_path, "segment", outputs), "backend": "cpu", **PATIENT})
    assert len(robot.ask(robot.camera(), image_message(GREY)).detections) == 255
    robot.status("postprocess", lambda status: "or 255 detections" in status.message)
