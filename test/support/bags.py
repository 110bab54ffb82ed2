"""Bags of every kind, written by `rosbags` and `mcap`, which share no code with our readers."""

import io
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from sources.media import number_of

TOPIC = "/camera/image"
START_NS = 1_700_000_000 * 10**9
PERIOD_NS = 100_000_000
# The name of each kind of bag, as `write_bag` takes it.
KINDS = ("mcap", "sqlite", "ros1")
TYPES = get_typestore(Stores.ROS2_JAZZY)
_TF = "tf2_msgs/msg/TFMessage"


class Entry(NamedTuple):
    topic: str
    logged_ns: int
    message: object


def make(type, **fields):
    package, name = type.split("/")
    return TYPES.types[f"{package}/msg/{name}"](**fields)


def header(stamp_ns, frame_id="camera"):
    stamp = make("builtin_interfaces/Time", sec=stamp_ns // 10**9, nanosec=stamp_ns % 10**9)
    return make("std_msgs/Header", stamp=stamp, frame_id=frame_id)


def image_message(pixels, stamp_ns=0, encoding="bgr8", frame_id="camera"):
    """`encoding` may be `png` or `jpeg`, for a CompressedImage."""
    start = header(stamp_ns, frame_id)
    if encoding in ("png", "jpeg"):
        data = cv2.imencode(f".{encoding}", pixels)[1].reshape(-1)
        return make("sensor_msgs/CompressedImage", header=start, format=encoding, data=data)
    height, width = pixels.shape[:2]
    data = np.ascontiguousarray(pixels).reshape(-1).view(np.uint8)
    size = {"height": height, "width": width, "step": data.size // height}
    return make(
        "sensor_msgs/Image", header=start, encoding=encoding, is_bigendian=0, data=data, **size
    )


def image_entries(pictures, topic=TOPIC, encoding="bgr8", stamps_ns=None, period_ns=PERIOD_NS):
    """One for each array, `period_ns` apart. The stamps are those times, unless given."""
    for number, pixels in enumerate(pictures):
        logged_ns = START_NS + number * period_ns
        stamp_ns = logged_ns if stamps_ns is None else stamps_ns[number]
        yield Entry(topic, logged_ns, image_message(pixels, stamp_ns, encoding))


def write_bag(path, entries, kind="mcap", compression=""):
    """Returns the bag: a rosbag2 folder, or `path` with `.bag` for ROS 1.

    `compression` is `file` or `message` for rosbag2, and `lz4` or `bz2` for ROS 1.
    """
    if kind == "ros1":
        path = Path(path).with_suffix(".bag")
        writer, types = rosbag1.Writer(path), get_typestore(Stores.ROS1_NOETIC)
        types.register({_TF: TYPES.fielddefs[_TF]})
        if compression:
            writer.set_compression(writer.CompressionFormat[compression.upper()])
    else:
        plugin = rosbag2.StoragePlugin["MCAP" if kind == "mcap" else "SQLITE3"]
        writer, types = rosbag2.Writer(path, version=9, storage_plugin=plugin), TYPES
        if compression:
            mode = rosbag2.CompressionMode[compression.upper()]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for topic, logged_ns, message in entries:
            type = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, type, typestore=types)
            data = TYPES.serialize_cdr(message, type)
            data = TYPES.cdr_to_ros1(data, type) if kind == "ros1" else data
            writer.write(connections[topic], logged_ns, data)
    return Path(path)


def write_mcap(path, entries, compression="zstd", **options):
    """A lone file. `options` are those of `mcap.writer.Writer`, such as `chunk_size`."""
    stream, channels = io.BytesIO(), {}
    writer = McapWriter(stream, compression=CompressionType[compression.upper()], **options)
    writer.start("ros2")
    for topic, logged_ns, message in entries:
        type = message.__msgtype__
        if topic not in channels:
            schema = writer.register_schema(type, "ros2msg", b"")
            channels[topic] = writer.register_channel(topic, "cdr", schema)
        data = bytes(TYPES.serialize_cdr(message, type))
        writer.add_message(channels[topic], logged_ns, data, logged_ns)
    writer.finish()
    path.write_bytes(stream.getvalue())
    return path


def storage_of(bag):
    """The one file that holds the messages."""
    (file,) = (f for f in bag.iterdir() if f.suffix != ".yaml") if bag.is_dir() else (bag,)
    return file


def cut(bag, share=0.6):
    """Keeps the start of its file, as a power cut does."""
    file = storage_of(bag)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    if bag.is_dir():
        (bag / "metadata.yaml").unlink(missing_ok=True)
    return bag


def numbers_in(recording):
    """Of frames made by `sources.media.numbered`."""
    return [number_of(frame.image.to_bgr()) for frame in recording]
