import shutil
import sqlite3
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from mcap.writer import Writer

from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.sources.bags.bag import Bag
from amr_trt.sources.recording import open_recording
from sources.media import number_of, numbered, picture, write_video
from support.bags import (
    KINDS,
    PERIOD_NS,
    START_NS,
    TOPIC,
    Entry,
    image_entries,
    make,
    numbers_in,
    storage_of,
    write_bag,
    write_mcap,
)

COMPRESSIONS = [(kind, how) for kind in ("mcap", "sqlite") for how in ("", "file", "message")]
COMPRESSIONS += [("ros1", how) for how in ("", "lz4", "bz2")]


def drive(count=10, **options):
    return list(image_entries(map(numbered, range(count)), **options))


@pytest.mark.parametrize("encoding", ["bgr8", "png"])
@pytest.mark.parametrize(("kind", "compression"), COMPRESSIONS)
def test_every_kind_gives_the_pictures_that_went_in(tmp_path, kind, compression, encoding):
    pictures, stamps_ns = [picture(seed=n) for n in range(3)], [7, 0, 0]
    entries = image_entries(pictures, encoding=encoding, stamps_ns=stamps_ns)
    bag = write_bag(tmp_path / "bag", entries, kind, compression)
    bag = bag.rename(bag.with_stem("12:30 #1?"))
    before = set(tmp_path.rglob("*"))
    for path in (bag, storage_of(bag)):
        recording = open_recording(path)
        for frames in (list(recording), list(recording)):
            assert np.array_equal([frame.image.to_bgr() for frame in frames], pictures)
            assert [frame.stamp_ns for frame in frames] == stamps_ns
            assert {(frame.source, frame.frame_id) for frame in frames} == {(TOPIC, "camera")}
        assert (recording.count, recording.topic, recording.cut_off) == (3, TOPIC, "")
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lz4", "chunk_size": 1},
        {"chunk_size": 30000},
        {"use_chunking": False},
        {"use_statistics": False},
        {"repeat_channels": False, "repeat_schemas": False},
    ],
)
def test_any_mcap_layout_is_read_in_order_of_time(tmp_path, options):
    entries = drive()
    shuffled = [entries[n] for n in np.random.default_rng(0).permutation(10)]
    recording = open_recording(write_mcap(tmp_path / "a.mcap", shuffled, **options))
    assert (numbers_in(recording), recording.count, recording.cut_off) == ([*range(10)], 10, "")


@pytest.mark.parametrize("kind", KINDS)
def test_chosen_topics_come_merged_and_ties_as_written(tmp_path, kind):
    def words(topic, times):
        return [Entry(topic, t, make("std_msgs/String", data=f"{topic}{t}")) for t in times]

    entries = words("/b", (1, 3, 5)) + words("/a", (2, 3, 4)) + words("/other", (0, 9))
    bag = Bag(write_bag(tmp_path / "bag", entries, kind))
    messages = bag.messages(topic for topic in bag.counts if topic.name != "/other")
    assert [m.cdr()[8:11] for m in messages] == [b"/b1", b"/a2", b"/b3", b"/a3", b"/a4", b"/b5"]
    assert (bag.first_ns, bag.last_ns) == (0, 9)


@pytest.mark.parametrize(("kind", "compression"), [("mcap", ""), ("sqlite", "file"), ("ros1", "")])
def test_a_split_bag_is_read_whole_with_or_without_metadata(tmp_path, kind, compression):
    (folder := tmp_path / "split").mkdir()
    for number, entry in enumerate(drive(12)):
        part = write_bag(tmp_path / f"run_{number}", [entry], kind, compression)
        shutil.move(storage_of(part), folder)
    names = [file.name for n in range(12) for file in folder.glob(f"run_{n}.*")]
    listing = f"rosbag2_bagfile_information:\n  relative_file_paths: {names}"
    assert numbers_in(open_recording(folder)) == [*range(12)]
    for metadata in ("", "{[", "\0\0", "a: 1", listing.replace("run", "renamed"), listing):
        (folder / "metadata.yaml").write_text(metadata)
        recording = open_recording(folder)
        assert (numbers_in(recording), recording.cut_off) == ([*range(12)], "")
    (folder / names[3]).unlink()
    (folder / names[11]).write_bytes(b"")
    recording = open_recording(folder)
    assert numbers_in(recording) == [0, 1, 2, *range(4, 11)]
    assert recording.cut_off == f"{names[3]} is missing. {names[11]} is empty or damaged."


@pytest.mark.parametrize("kind", [*KINDS, "video"])
def test_a_range_and_a_stride(tmp_path, kind):
    if kind == "video":
        path = write_video(tmp_path / "a.avi", 10, fps=10)
    else:
        path = write_bag(tmp_path / "bag", drive(stamps_ns=[0] * 10), kind)
    assert numbers_in(open_recording(path, "", 0.3, 0.9, 2)) == [3, 5, 7]
    assert numbers_in(open_recording(path, "", 0.8, 1e30)) == [8, 9]
    recording = open_recording(path, stride=3)
    assert (numbers_in(recording), recording.count) == ([0, 3, 6, 9], 4)
    for excerpt, cause in [
        ((5, None), "no frame"),
        ((0.11, 0.12), "no frame"),
        ((-1, None), "--start"),
        ((float("nan"), None), "--start"),
        ((2, 1), "--end"),
        ((0, None, 0), "--stride"),
    ]:
        with pytest.raises(UserError, match=cause):
            open_recording(path, "", *excerpt)


def test_the_topic_is_chosen_only_where_there_is_no_doubt(tmp_path):
    depth = [*image_entries([np.ones((4, 4), np.uint16)], "/depth", "16UC1")]
    log = [Entry("/log", START_NS, make("std_msgs/String", data="words"))]
    assert open_recording(write_bag(tmp_path / "one", depth + log + drive(1))).topic == TOPIC
    two = write_bag(tmp_path / "two", depth + log + drive(1) + drive(2, topic="/rear"))
    assert open_recording(two, "rear").count == 2
    for topic, cause in [
        ("", "several"),
        ("/x", "not there"),
        ("/depth", "depth"),
        ("/log", "Str"),
    ]:
        with pytest.raises(UserError, match=rf"{cause}.*{TOPIC} \(1 Image\), /rear \(2 Image\)"):
            open_recording(two, topic)
    with pytest.raises(UserError, match=r"none holds images.*/depth \(1 Image, depth\), /log"):
        open_recording(write_bag(tmp_path / "none", depth + log))


def test_neither_a_strange_topic_nor_a_bad_frame_stops_the_read(tmp_path):
    source = Bag(write_bag(tmp_path / "source", drive(1)))
    good = next(source.messages(source.counts)).cdr()
    with (tmp_path / "a.mcap").open("wb") as file:
        writer = Writer(file)
        writer.start()
        images = writer.register_channel(
            TOPIC, "cdr", writer.register_schema("sensor_msgs/Image", "", b"")
        )
        strange = writer.register_channel("/strange", "json", 0)
        for time, data in enumerate((good[:-9], b"", b"\x28\xb5\x2f\xfd" * 9, good)):
            writer.add_message(strange, time, b"\xff", time)
            writer.add_message(images, time * PERIOD_NS, data, time)
        writer.finish()
    recording = open_recording(tmp_path / "a.mcap")
    *bad, frame = recording
    assert [item.reason[:10] for item in bad] == ["at 0.000 s", "at 0.100 s", "at 0.200 s"]
    assert number_of(frame.image.to_bgr()) == 0 and not recording.cut_off


def test_what_is_not_a_bag_is_refused(tmp_path):
    for name in ("a.bag", "b.mcap", "c.db3", "d.db3.zstd"):
        (tmp_path / name).write_text("words\n" * 99)
        with pytest.raises(UserError, match="not a rosbag"):
            open_recording(tmp_path / name)
    with pytest.raises(UserError, match="several bags"):
        open_recording(tmp_path)
    with closing(sqlite3.connect(tmp_path / "e.db3")) as database:
        database.execute("CREATE TABLE people (name)")
    with pytest.raises(UserError, match="not a bag"):
        open_recording(tmp_path / "e.db3")
    with pytest.raises(UserError, match="no topics"):
        open_recording(write_video(tmp_path / "a.avi"), TOPIC)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_bag_is_never_in_memory(tmp_path, kind):
    bag = write_bag(tmp_path / "bag", image_entries([picture(640, 480)] * 50), kind)
    tracemalloc.start()
    count = sum(isinstance(item, Frame) for item in open_recording(bag))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 50 and peak_bytes < storage_of(bag).stat().st_size / 2


def test_public_bags_give_their_frames_or_list_their_topics(shared):
    frames = {}
    for path in (shared / "bags").iterdir():
        bag = Bag(path)
        assert sum(1 for _ in bag.messages(bag.counts)) == bag.counts.total() and not bag.cut_off
        frames[path.name] = 0
        for topic in bag.counts:
            try:
                items = list(open_recording(path, topic.name))
            except UserError as error:
                assert topic.name in str(error)
                assert "--topic" in str(error) or "none holds images" in str(error)
            else:
                assert {type(item) for item in items} == {Frame}
                frames[path.name] += len(items)
    assert {name: count for name, count in frames.items() if count} == {
        "ait_images": 3,
        "robocodec_test_0.mcap": 4,
        "robocodec_test_1.mcap": 2,
        "spot_compressed.bag": 3,
        "spot_raw.bag": 3,
    }


def test_ros1_messages_in_an_mcap(tmp_path):
    source = Bag(write_bag(tmp_path / "source", drive(3), "ros1"))
    with (tmp_path / "a.mcap").open("wb") as file:
        writer = Writer(file)
        writer.start("ros1")
        schema = writer.register_schema("sensor_msgs/Image", "ros1msg", b"")
        channel = writer.register_channel(TOPIC, "ros1", schema)
        for message in source.messages(source.counts):
            writer.add_message(channel, message.logged_ns, message.stored, 0)
        writer.finish()
    assert numbers_in(open_recording(tmp_path / "a.mcap")) == [0, 1, 2]
