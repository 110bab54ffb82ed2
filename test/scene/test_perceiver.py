"""What the perceiver does with events that come late, out of order, or faster than it works."""

from amr_trt.core.frame import Frame
from amr_trt.core.image import Image
from amr_trt.core.results import Selection
from amr_trt.scene.events import Outputs, Tracked
from amr_trt.scene.tracking.config import ReuseConfig
from support.rig import Rig
from support.scenes import LABELS, Thing


def rig_with(**settings):
    rig = Rig(odom_frame="", **settings)
    rig.things = [Thing(3, 0)]
    rig.run(0.3)
    return rig


def next_events(rig):
    rig.stamp_ns += 10**8
    return rig.events()


def test_every_result_is_tracked_and_the_newest_is_measured():
    rig, heard = rig_with(track=True), []
    rig.perceiver.outputs.subscribe(heard.append)
    outputs = rig.perceiver.observe(*(next_events(rig)[0] for _ in range(3)))
    assert [type(each) for each in outputs] == [Tracked] * 3 + [Outputs] and heard == outputs
    assert outputs[-1].stamp_ns == rig.stamp_ns


def test_obstacles_wait_neither_for_tracks_nor_for_3d_boxes():
    rig, heard = rig_with(track=True, detections_3d=True), []
    rig.perceiver.outputs.subscribe(lambda output: heard.append(type(output)))
    rig.perceiver.measured.subscribe(lambda o: heard.append((bool(o.obstacles), o.objects)))
    assert rig.step().objects.ids.tolist() == [1]
    assert heard == [(True, None), Tracked, Outputs]


def test_a_result_waits_for_its_depth_but_not_for_ever():
    rig = rig_with(depth=True)
    (first, first_depth), (second, _) = next_events(rig), next_events(rig)
    assert rig.perceiver.observe(first) == rig.perceiver.observe(second) == []
    (outputs,) = rig.perceiver.observe(first_depth)
    assert outputs.obstacles and outputs.stamp_ns == first.result.frame.stamp_ns
    assert rig.step(frames=False) is rig.step(frames=False) is None
    assert "The nearest depth is 100 ms" in rig.step(frames=False).blindness.reason
    assert not rig.perceiver.waits


def test_a_result_waits_for_odometry_that_lags():
    rig = Rig()
    rig.run(0.3)
    rig.has_odometry = False
    assert rig.step().obstacles and rig.step() is None
    rig.has_odometry = True
    assert rig.step(frames=False).obstacles


def test_the_limit_goes_stale_by_the_clock():
    rig = rig_with()
    rig.run(3)
    assert rig.perceiver.speed_percent("") > 50
    rig.stamp_ns += 6 * 10**8
    assert rig.perceiver.speed_percent("") == 15


def test_tracks_stand_in_without_being_measured_and_not_after_a_change_of_selection():
    rig = rig_with(track=True)
    rig.setup = type(rig.setup)(rig.config, reuse=ReuseConfig(infer_every=9))
    rig.restart()
    rig.run(0.3)
    picture = Image.from_array(rig.camera.render([]).picture)
    frame, names = Frame(picture, rig.stamp_ns + 10**8), ("", "", LABELS)
    (tracked,) = rig.perceiver.observe(rig.perceiver.stand_in(frame, *names, Selection()))
    assert tracked.ids.tolist() == [1] and tracked.age_ns == 10**8
    frame.stamp_ns += 1
    assert rig.perceiver.stand_in(frame, *names, Selection(score=0.5)) is None
