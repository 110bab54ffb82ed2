"""One wrong bit, or one lost file, anywhere: a bag gives every message, or says that it cannot."""

import random
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from amr_trt.core.errors import UserError
from amr_trt.sources.bags.bag import Bag
from amr_trt.sources.bags.message import Topic
from support.bags import KINDS, TOPIC, image_entries, storage_of, write_bag, write_mcap

COUNT = 6
FLIPS = 400


def entries():
    pictures = [np.full((2, 2, 3), number, np.uint8) for number in range(COUNT)]
    both = [*image_entries(pictures), *image_entries(pictures, "/other")]
    return sorted(both, key=lambda entry: entry.logged_ns)


def read(path):
    """The different messages that a replay would get, and the bag's complaint."""
    bag = Bag(path)
    topics = [topic for topic in bag.counts if topic.name == TOPIC and bag.counts[topic]]
    if not topics:
        raise UserError("No such topic.")
    times_ns = range(bag.first_ns, 2**63 - 1)
    return len({message.stored for message in bag.messages(topics, times_ns)}), bag.cut_off


MAKERS = {
    "mcap": lambda path: write_mcap(path.with_suffix(".mcap"), entries(), chunk_size=200),
    "mcap without checksums": lambda path: write_mcap(
        path.with_suffix(".mcap"), entries(), "none", chunk_size=200, enable_crcs=False
    ),
    "mcap without chunks": lambda path: write_mcap(
        path.with_suffix(".mcap"), entries(), use_chunking=False
    ),
    "sqlite": lambda path: write_bag(path, entries(), "sqlite"),
    "ros1": lambda path: write_bag(path, entries(), "ros1"),
}


def silent_losses(bag, flips):
    file = storage_of(bag)
    whole = file.read_bytes()
    used = [place for place in range(len(whole)) if any(whole[max(place - 8, 0) : place + 8])]
    for bit in random.Random(0).sample(range(8 * len(used)), min(flips, 8 * len(used))):
        data = bytearray(whole)
        data[used[bit // 8]] ^= 1 << bit % 8
        file.write_bytes(data)
        try:
            count, complaint = read(bag)
        except UserError:
            continue
        if count < COUNT and not complaint:
            yield used[bit // 8], bit % 8


@pytest.mark.parametrize("kind", MAKERS)
def test_no_wrong_bit_loses_a_message_unnoticed(tmp_path, kind):
    bag = MAKERS[kind](tmp_path / "bag")
    assert read(bag) == (COUNT, "")
    assert list(silent_losses(bag, FLIPS)) == []


def test_a_damaged_index_of_times_is_not_needed(tmp_path):
    file = storage_of(write_bag(tmp_path / "bag", entries(), "sqlite"))
    with closing(sqlite3.connect(file)) as database:
        ((page,),) = database.execute("SELECT rootpage FROM sqlite_master WHERE type = 'index'")
    data = bytearray(file.read_bytes())
    data[page * 4096 - 8] ^= 0x80  # The first row's time becomes negative.
    file.write_bytes(data)
    assert read(file) == (COUNT, "")


@pytest.mark.parametrize("kind", ["mcap", "sqlite"])
def test_a_bag_that_holds_less_than_its_metadata_counts(tmp_path, kind):
    bag = write_bag(tmp_path / "bag", entries(), kind)
    storage_of(write_bag(tmp_path / "short", entries()[:-2], kind)).replace(storage_of(bag))
    count, complaint = read(bag)
    assert (
        count == 5 and f"holds 5 messages of {TOPIC}, and its metadata.yaml counts 6" in complaint
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_gap_between_splits_is_named_without_metadata(tmp_path, kind):
    (folder := tmp_path / "drive").mkdir()
    for number in (3, 4, 6):
        file = storage_of(write_bag(tmp_path / f"part{number}", entries(), kind))
        file.replace(folder / f"drive_{number}{file.suffix}")
    assert Bag(folder).cut_off == f"drive_5{file.suffix} is missing."
    (folder / f"drive_6{file.suffix}").unlink()
    assert Bag(folder).cut_off == ""


@pytest.mark.parametrize("text", ["[" * 2000, "a: &a [*a]", "a: !!bool maybe", "a: 1", ""])
def test_bad_metadata_is_named_and_the_bag_is_read(tmp_path, caplog, text):
    bag = write_bag(tmp_path / "bag", entries())
    (bag / "metadata.yaml").write_text(text)
    assert read(bag) == (COUNT, "") and "metadata.yaml" in caplog.text


@pytest.mark.parametrize("type", ["tf/tfMessage", "tf/msg/tfMessage", "tf2_msgs/TFMessage"])
def test_transforms_have_one_type(type):
    assert Topic.of("/tf", type, "ros1").type == "tf2_msgs/msg/TFMessage"
