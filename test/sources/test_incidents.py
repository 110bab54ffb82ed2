import json
import os
import time
from itertools import pairwise

import numpy as np
import pytest
import yaml
from mcap.reader import make_reader

from amr_trt.core.cdr import pack_image
from amr_trt.core.encodings import ENCODINGS
from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write
from amr_trt.core.frame import Frame
from amr_trt.core.image import Image
from amr_trt.sensors.camera.messages import IMAGE, TF
from amr_trt.sources.bags import ring as ring_module
from amr_trt.sources.bags.incidents import IncidentFolder, read_setups
from amr_trt.sources.bags.message import Topic
from amr_trt.sources.bags.ring import Ring
from amr_trt.sources.bags.writer import write_bag
from amr_trt.sources.recording import open_recording
from amr_trt.tasks.boxes.messages import DETECTIONS
from sources.media import numbered, picture
from support.bags import TYPES, numbers_in
from support.images import encode

CAMERA = Topic("/image", IMAGE)


def filled(count=3, limit_bytes=2**20):
    ring, buffer = Ring(600, limit_bytes), numbered(0)
    for number in range(count):
        buffer[:] = numbered(number)
        ring.add_frame(CAMERA, Frame(Image.from_array(buffer), number))
    return ring


@pytest.mark.parametrize("encoding", ["bgr8", "rgba8", "mono16", "yuyv", "nv12", "bayer_grbg8"])
def test_a_packed_frame_is_the_same_image_to_another_reader(encoding):
    image = encode(picture(), encoding, padding=2).image()
    message = TYPES.deserialize_cdr(pack_image(Frame(image, 5 * 10**9 + 6, "eye")), IMAGE)
    fields = message.data, message.width, message.height, message.step, message.encoding
    assert ENCODINGS[message.encoding] is image.layout
    assert np.array_equal(Image.checked(*fields, message.is_bigendian).to_bgr(), image.to_bgr())
    assert (message.header.stamp.nanosec, message.header.frame_id) == (6, "eye")


def test_the_frames_that_fit_replay(tmp_path):
    ring = filled(20, limit_bytes=round(4.5 * numbered(0).size))
    path = IncidentFolder(tmp_path / "new", 2**20).save(ring.snapshot(), "a reason")
    first, _, _, last = numbers_in(open_recording(path))
    assert (first, last) == (0, 19)
    with path.open("rb") as file:
        (note,) = make_reader(file).iter_metadata()
    assert note.metadata == {
        "format_version": "1",
        "reason": "a reason",
        "number": "1",
        "setups": "[]",
    }


def test_messages_are_not_copied_and_old_ones_go(monkeypatch):
    ring, messages = Ring(2, 2**20), [bytes([n]) * 99 for n in range(5)]
    for second, message in enumerate(messages):
        monkeypatch.setattr(ring_module, "monotonic_ns", lambda now=second: now * 10**9)
        ring.add(CAMERA, message)
    assert [id(entry.message) for entry in ring.snapshot()] == list(map(id, messages[2:]))


class Drive:
    """A ring on a clock of its own, fed at 30 Hz and trimmed at 10."""

    FRAME_BYTES, PERIOD_NS = 64 * 64 * 3, 10**9 // 30

    def __init__(self, monkeypatch, seconds, frames, in_use=tuple):
        self.ring, self.now_ns = Ring(seconds, frames * self.FRAME_BYTES, in_use), 0
        monkeypatch.setattr(ring_module, "monotonic_ns", lambda: self.now_ns)

    def ticks(self, seconds):
        for number in range(30 * seconds):
            self.now_ns += self.PERIOD_NS
            yield number
            if number % 3 == 0:
                self.ring.trim()

    def message(self, late_ns=0, side=64):
        pixels = np.zeros((side, side, 3), np.uint8)
        return pack_image(Frame(Image.from_array(pixels), self.now_ns - late_ns))

    def stamps(self, topic=CAMERA):
        return [entry.stamp_ns for entry in self.ring.snapshot() if entry.topic == topic]


@pytest.mark.parametrize("cameras", [1, 3])
def test_thinned_frames_span_the_seconds_and_keep_their_own_depth(monkeypatch, cameras):
    drive = Drive(monkeypatch, 20, 43 * cameras)  # As 256 MiB holds of 1080p.
    topics = [(Topic(f"/{n}/image", IMAGE), Topic(f"/{n}/depth", IMAGE)) for n in range(cameras)]
    for _ in drive.ticks(50):
        for image, depth in topics:
            drive.ring.add_image(image, drive.message())
            drive.ring.add_image(depth, drive.message(drive.PERIOD_NS + 5, 48), image.name)
        assert drive.ring._bytes <= 1.25 * 43 * cameras * drive.FRAME_BYTES
    for image, depth in topics:
        stamps = drive.stamps(image)
        assert stamps[-1] == drive.now_ns and 19.9e9 < stamps[-1] - stamps[0] < 22e9
        assert max(b - a for a, b in pairwise(stamps)) < 1.7e9
        assert {stamp - 5 for stamp in stamps[:-1]} <= set(drive.stamps(depth))
    assert not drive.ring.is_short


def test_each_cameras_frames_keep_their_own_cloud_though_the_first_camera_dies(monkeypatch):
    drive, rear, cloud = Drive(monkeypatch, 10, 60), Topic("/rear", IMAGE), Topic("/cloud", IMAGE)
    for number in drive.ticks(9):
        drive.ring.add_shared(cloud, drive.message(5), [CAMERA.name, rear.name])
        for topic in [rear, CAMERA][: 1 + (number < 100)]:
            drive.ring.add_image(topic, drive.message())
    clouds, frames = drive.stamps(cloud), {*drive.stamps(), *drive.stamps(rear)}
    assert {stamp - 5 for stamp in frames} <= {*clouds} and len({*clouds}) == len(clouds) < 60


def test_frames_that_a_model_saw_or_hangs_on_are_the_last_to_go(monkeypatch):
    seen, hung = [], []
    drive = Drive(monkeypatch, 10, 40, lambda: hung)
    for number in drive.ticks(9):
        drive.ring.add_image(CAMERA, drive.message())
        if number % 10 == 0 and not hung:
            drive.ring.add_result(Topic("/found", DETECTIONS), drive.message(0, 1), "/image", False)
            seen.append(drive.now_ns)
        if number == 151:
            hung.append(drive.now_ns)
    assert {*seen[:-1], *hung} <= set(drive.stamps()) and len(drive.stamps()) < 40


def test_it_knows_when_even_thinning_is_not_enough(monkeypatch):
    drive = Drive(monkeypatch, 20, 10)
    for _ in drive.ticks(10):
        drive.ring.add_image(CAMERA, drive.message())
        drive.ring.add(Topic("/tf", TF), bytes(1000))
    held_s, held_bytes = drive.ring.fill()
    assert drive.ring.is_short and held_s < 5 and held_bytes <= 10 * drive.FRAME_BYTES
    assert len(drive.stamps()) > 2


def test_static_transforms_are_offered_latched_in_the_form_of_both_releases(tmp_path):
    ring = filled()
    ring.add(Topic("/tf_static", TF), b"\0\1\0\0\0\0\0\0", latched=True)
    with IncidentFolder(tmp_path, 2**20).save(ring.snapshot(), "").open("rb") as file:
        reader = make_reader(file)
        channels = reader.get_summary().channels.values()
        notes = {note.name: note.metadata for note in reader.iter_metadata()}
    offers = {c.topic: yaml.safe_load(c.metadata["offered_qos_profiles"]) for c in channels}
    (offer,) = offers["/tf_static"]
    assert (offer["reliability"], offer["durability"], offers["/image"]) == (1, 1, None)
    assert list(notes["rosbag2"]) == ["ROS_DISTRO"]  # Without it, Jazzy expects words.


def early_incident(path, **note):
    """As the first release wrote it."""
    with write_bag(path) as bag:
        bag.note("amr_trt.incident", {"format_version": "1", "reason": "save_incident", **note})
        for number in range(3):
            bag.add(CAMERA, number, pack_image(Frame(Image.from_array(numbered(number)), number)))
    return path


def test_an_early_incident_opens_and_a_damaged_or_later_one_is_named(tmp_path):
    path = early_incident(tmp_path / "early.mcap")
    assert numbers_in(open_recording(path)) == [0, 1, 2] and read_setups(path) == []
    for setups in ("{", "[1]", "7", json.dumps([{"camera": 1}]), "[" * 10**5):
        with pytest.raises(UserError, match="damaged"):
            read_setups(early_incident(path, setups=setups))
    with pytest.raises(UserError, match="later release"):
        read_setups(early_incident(path, setups="[]", format_version="2"))


def test_the_oldest_go_first_whatever_their_dates(tmp_path):
    first = IncidentFolder(tmp_path, 2**20).save(filled().snapshot(), "")
    folder = IncidentFolder(tmp_path, round(first.stat().st_size * 2.5))
    first = first.rename(tmp_path / "incident_20980101T000000.000000Z.mcap")
    early_incident(tmp_path / "incident_20990101T000000.000000Z.mcap")
    second = folder.save(filled().snapshot(), "")
    assert set(tmp_path.iterdir()) == {first, second}
    third = folder.save(filled().snapshot(), "")
    assert set(tmp_path.iterdir()) == {second, third}


def test_a_half_written_file_counts_for_nothing_and_goes_once_its_writer_has(tmp_path):
    first = IncidentFolder(tmp_path, 2**20).save(filled().snapshot(), "")
    folder = IncidentFolder(tmp_path, round(first.stat().st_size * 2.5))
    (tmp_path / ".incident_20990101T000000.000000Z.mcap.0123abcd.partial").write_bytes(bytes(10**6))
    with atomic_write(others := tmp_path / "incident_20980101T000000.000000Z.mcap") as file:
        file.write(bytes(10**6))
        second = folder.save(filled().snapshot(), "")
    assert set(tmp_path.iterdir()) == {first, second, others}


def test_only_our_oldest_files_are_deleted(tmp_path):
    (tmp_path / "incident_kept.mcap").write_bytes(bytes(10**5))
    first = IncidentFolder(tmp_path, 2**20).save(filled().snapshot(), "")
    folder = IncidentFolder(tmp_path, round(first.stat().st_size * 2.5))
    paths = [folder.save(filled().snapshot(), "") for _ in range(3)]
    assert set(tmp_path.iterdir()) == {tmp_path / "incident_kept.mcap", *paths[1:]}
    assert IncidentFolder(tmp_path, 1).save(filled().snapshot(), "").exists()


def test_it_says_why_it_cannot_save(tmp_path):
    with pytest.raises(UserError, match="incident_mib"):
        IncidentFolder(tmp_path, 2**20).save(filled(limit_bytes=100).snapshot(), "")
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="`incident_folder`: cannot write"):
        IncidentFolder(tmp_path / "file", 2**20)


def test_incidents_expire_by_the_earlier_of_their_dates(tmp_path):
    now_s = time.time()

    def saved(named_days, changed_days, name="incident_%Y%m%dT%H%M%S.000000Z.mcap"):
        path = tmp_path / time.strftime(name, time.gmtime(max(now_s - named_days * 86400, 9)))
        path.touch()
        os.utime(path, (max(now_s - changed_days * 86400, 9),) * 2)
        return path

    gone = [saved(8, 8), saved(9, 0), saved(-5, 8)]
    unset_clock = saved(1e5, 1e5)
    kept = {saved(6, 6), saved(99, 99, "kept_%Y.mcap"), unset_clock}
    assert not IncidentFolder(tmp_path, 2**20).expire() and all(path.exists() for path in gone)
    (folder := IncidentFolder(tmp_path, 2**20, 7)).expire()
    assert set(tmp_path.iterdir()) == kept
    os.utime(unset_clock, (unset_clock.stat().st_mtime - 8 * 86400,) * 2)
    assert not folder.expire() and not unset_clock.exists()
    gone[0].mkdir()
    assert "cannot delete" in folder.expire()
