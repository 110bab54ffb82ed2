import numpy as np
import pytest

from amr_trt.core.results import Detections
from amr_trt.scene.tracking.config import TrackConfig
from amr_trt.scene.tracking.tracker import NO_ID, Tracker
from support.tracks import TUD, drive, follow, footage, score, turned, walkers

S, SIZE = 10**9, (640, 480)
NOTHING = Detections.of([], [], [])


def boxes(*lefts, score=0.95, label=0, width=30):
    return Detections(np.float32([[x, 200, x + width, 280, score, label] for x in lefts]))


def totals(runs, told=False):
    names = ("num_switches", "num_unique_objects", "idf1")
    scores = [score(shots, follow(Tracker(), shots, told), names) for shots in runs]
    switches, objects, idf1 = np.sum([[s[name] for name in names] for s in scores], axis=0)
    return switches, objects, idf1 / len(runs)


def test_a_weak_box_gets_its_id_later_and_is_never_hidden():
    tracker, found = Tracker(), boxes(100, 300)
    found.scores[1] = 0.4
    before = found.rows.copy()
    assert tracker.update(found, 0).tolist() == [1, NO_ID]
    predicted, ids = tracker.predict(S // 20, SIZE)
    assert np.allclose(predicted.rows, before) and ids.tolist() == [1, NO_ID]
    assert tracker.update(found[::-1], S // 10).tolist() == [NO_ID, 1]
    assert tracker.update(found, S // 5).tolist() == [1, 2]
    assert (found.rows == before).all()
    assert Tracker(TrackConfig(track_confirm=0)).update(found, 0).tolist() == [1, 2]


def test_an_id_stays_in_its_class():
    tracker = Tracker()
    tracker.update(boxes(100), 0)
    assert tracker.update(boxes(100, label=1), S // 10).tolist() == [2]
    assert tracker.update(boxes(100), S // 5).tolist() == [1]


@pytest.mark.parametrize("fps", [7, 30])
@pytest.mark.parametrize(("hidden_s", "identity"), [(1.5, 1), (2.5, 2)])
def test_a_hidden_object_is_kept_for_a_time_not_a_number_of_frames(fps, hidden_s, identity):
    tracker = Tracker()
    for time_s in np.arange(0, 2 + hidden_s, 1 / fps):
        found = NOTHING if 1 < time_s < 1 + hidden_s else boxes(100 * time_s)
        ids = tracker.update(found, round(time_s * S))
    assert ids.tolist() == [identity] and tracker.restarts == 0


def test_dropped_frames_do_not_hand_an_id_to_the_next_in_line():
    """In the gap, each box moves on to just where the one ahead was last seen."""
    tracker = Tracker()
    for frame in [*range(30), *range(47, 90, 4)]:
        found = boxes(*(5 * frame + np.arange(3) * 90))
        assert tracker.update(found, frame * S // 30, np.eye(3)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("jump_ns", [-1, -1000 * S, 3 * S, 10**18])
def test_a_clock_jump_ends_all_tracks_and_gives_no_id_twice(jump_ns):
    tracker = Tracker()
    tracker.update(boxes(100, 300), 2000 * S)
    assert tracker.update(boxes(100, 300), 2000 * S + jump_ns).tolist() == [3, 4]
    assert tracker.update(boxes(100, 300), 2000 * S + jump_ns + S // 7).tolist() == [3, 4]
    assert tracker.restarts == 1


def test_tracks_start_and_end_though_the_stamps_stand_still():
    tracker = Tracker()
    assert {tracker.update(boxes(100 + 5 * step), 0).item() for step in range(20)} == {1}
    for _ in range(40):
        tracker.update(NOTHING, 0)
    assert tracker.update(boxes(400), 0).tolist() == [2]


def test_a_prediction_follows_the_object_and_the_camera_and_changes_nothing():
    tracker = Tracker()
    assert [len(part) for part in tracker.predict(0, SIZE)] == [0, 0]
    for frame in range(11):
        tracker.update(boxes(100 + 10 * frame), frame * S // 10)
    shifted = np.array([[1, 0, 50], [0, 1, 0], [0, 0, 1.0]])
    for camera, left in [(shifted, 280), (-3 * shifted, 280), (None, 230)]:
        found, ids = tracker.predict(13 * S // 10, SIZE, camera)
        assert found.rows == pytest.approx(boxes(left).rows, abs=1) and ids.tolist() == [1]
    assert tracker.update(boxes(210), 11 * S // 10).tolist() == [1]


def test_a_prediction_stays_in_the_picture():
    tracker = Tracker()
    tracker.update(boxes(600, 570), 0)
    found, ids = tracker.predict(S // 7, SIZE, np.array([[1, 0, 50], [0, 1, 0], [0, 0, 1.0]]))
    assert found.rows == pytest.approx(boxes(620, width=20).rows) and ids.tolist() == [2]


def test_the_cameras_motion_tells_equal_things_in_a_row_apart():
    """The turn moves each box onto its neighbour's place, so the boxes alone show nothing."""
    tracker, found = Tracker(), boxes(235, 305, 375)
    tracker.update(found, 0, np.eye(3))
    assert tracker.update(found, S // 7, turned(0.15)).tolist() == [4, 1, 2]


@pytest.mark.parametrize("lefts", [(200,), (100, 170, 330)])
@pytest.mark.parametrize("told_on", [(), (1, 2, 3), (4, 6, 7)])
def test_a_sudden_turn_is_followed_with_no_camera_motion_or_only_some(lefts, told_on):
    tracker, turn = Tracker(), 0
    for frame in range(10):
        step = 0 if frame < 3 else 70 if frame < 7 else -70
        turn += step
        camera = np.array([[1, 0, step], [0, 1, 0], [0, 0, 1.0]]) if frame in told_on else None
        ids = tracker.update(boxes(*np.add(lefts, turn), width=20), frame * S // 7, camera)
        assert ids.tolist() == [1, 2, 3][: len(lefts)]


@pytest.mark.parametrize("camera", [np.full((3, 3), np.nan), np.zeros((3, 3))])
def test_an_impossible_camera_motion_counts_as_none(camera):
    tracker = Tracker()
    assert [tracker.update(boxes(100), n * S // 7, camera).item() for n in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("fps", [7, 30])
@pytest.mark.parametrize("told", [True, False])
def test_still_things_keep_their_ids_while_the_robot_drives_and_turns(fps, told):
    runs = [drive(seed, fps, 12, jitter=0.01, missed=0, false=0) for seed in range(300, 305)]
    switches, objects, _ = totals(runs, told)
    assert objects > 50 and switches <= (0 if told else 0.02 * objects)


@pytest.mark.parametrize("told", [True, False])
def test_few_ids_change_in_clutter_with_a_poor_detector(told):
    switches, objects, _ = totals([drive(seed, 7) for seed in range(300, 304)], told)
    assert objects > 150 and switches <= 0.05 * objects


def test_walkers_are_followed_through_changes_of_rate_and_dropped_frames():
    times_s = np.cumsum(np.repeat([1 / 30, 1 / 7, 1 / 15, 1 / 30], [60, 25, 30, 60]))
    times_s = times_s[np.random.default_rng(0).random(len(times_s)) > 0.2]
    assert totals([walkers(seed, times_s) for seed in range(300, 304)])[2] > 0.75


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("name", ["TUD-Campus", "TUD-Stadtmitte"])
def test_the_defaults_suit_other_footage(name, every):
    shots = footage(TUD / name / "test.txt", TUD / name / "gt.txt", 25)[::every]
    figures = score(shots, follow(Tracker(), shots))
    assert figures["mota"] > 0.49 and figures["idf1"] > 0.52


@pytest.mark.filterwarnings("error")
def test_any_boxes_at_any_times_give_distinct_ids_and_finite_predictions():
    random, tracker, stamp_ns = np.random.default_rng(0), Tracker(), 0
    for _ in range(600):
        count = random.choice([0, 1, 5, 40])
        corner = random.choice([0, 50, 60, 4000], (count, 2))
        size = random.choice([0, 0.01, 30, 4000], (count, 2))
        rows = np.c_[corner, corner + size, random.random(count), random.integers(0, 2, count)]
        stamp_ns += int(random.choice([0, 1, S // 30, S // 30, S // 7, S]))
        camera = turned(random.uniform(-3, 3)) if random.random() < 0.3 else None
        ids = tracker.update(Detections(rows.astype(np.float32)), stamp_ns, camera)
        assert len(ids) == count and len(set(ids[ids != NO_ID])) == (ids != NO_ID).sum()
        for moved in (tracker.predict(stamp_ns + S // 2, SIZE, camera)[0], tracker.steadied()):
            assert np.isfinite(moved.rows).all()
            assert (moved.boxes[:, 2:] >= moved.boxes[:, :2]).all()
