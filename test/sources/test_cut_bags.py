import os
import shutil
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest

from amr_trt.core.errors import UserError
from amr_trt.sources.recording import open_recording
from sources.media import write_video
from support.bags import (
    KINDS,
    PERIOD_NS,
    START_NS,
    cut,
    image_entries,
    storage_of,
    write_bag,
    write_mcap,
)

# Noise takes the same room compressed, so a share of the file is that share of the frames.
PICTURES = np.random.default_rng(0).integers(1, 256, (40, 120, 160, 3), np.uint8)


def whole_frames(path, pictures=PICTURES):
    """How many, having checked that they are intact and in order, and that the cut is told."""
    recording = open_recording(path)
    found = {(f.stamp_ns - START_NS) // PERIOD_NS: f.image.to_bgr() for f in recording}
    assert np.array_equal(list(found.values()), pictures[sorted(found)])
    assert f"ends {(max(found) - min(found)) / 10:.3f} s into" in recording.cut_off
    return len(found)


@pytest.mark.parametrize(
    ("kind", "compression"),
    [(kind, how) for kind in ("mcap", "sqlite") for how in ("", "file", "message")]
    + [("ros1", ""), ("ros1", "lz4")],
)
def test_the_frames_before_the_cut_are_kept(tmp_path, kind, compression):
    bag = write_bag(tmp_path / "bag", image_entries(PICTURES), kind, compression)
    assert whole_frames(cut(bag, 0.6)) >= 22


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
def test_half_a_compressed_chunk_gives_its_frames(tmp_path, compression):
    bag = write_mcap(tmp_path / "a.mcap", image_entries(PICTURES), compression, chunk_size=2**30)
    assert whole_frames(cut(bag, 0.6)) >= 21


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_that_were_never_written_are_not_pixels(tmp_path, kind):
    file = storage_of(write_bag(tmp_path / "bag", image_entries(PICTURES), kind))
    size = file.stat().st_size
    os.truncate(file, size * 6 // 10 // 4096 * 4096)
    os.truncate(file, size)
    assert whole_frames(file) >= 22


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_anywhere_never_passes_as_whole(tmp_path, kind):
    pictures = PICTURES[:6, :40, :40]
    file = storage_of(write_bag(tmp_path / "bag", image_entries(pictures), kind))
    size, counts = file.stat().st_size, []
    for length in sorted({*range(30), *range(30, size, 397), size - 1}, reverse=True):
        os.truncate(file, length)
        try:
            counts.append(whole_frames(file, pictures))
        except UserError as error:
            assert "cut off" in str(error) or "empty" in str(error)
            counts.append(0)
    assert counts == sorted(counts, reverse=True) and counts[0] >= 5


@pytest.mark.parametrize("kind", KINDS)
def test_damage_anywhere_is_no_crash(tmp_path, kind):
    file = storage_of(write_bag(tmp_path / "bag", image_entries(PICTURES[:6, :4, :4]), kind))
    whole, rng, read = np.frombuffer(file.read_bytes(), np.uint8), np.random.default_rng(0), 0
    meaningful = np.flatnonzero((whole != 0) & (whole != ord(" ")))
    for _ in range(200):
        damaged = whole.copy()
        damaged[rng.choice(meaningful, 6) + rng.integers(-3, 1, 6)] = rng.integers(0, 256, 6)
        file.write_bytes(damaged)
        try:
            read += bool(list(open_recording(file)))
        except UserError:
            continue
    assert read > 50


def test_sqlite_rows_are_found_when_their_tree_is_lost(tmp_path):
    pictures = np.random.default_rng(0).integers(1, 256, (700, 30, 40, 3), np.uint8)
    bag = write_bag(tmp_path / "bag", image_entries(pictures), "sqlite")
    assert whole_frames(cut(bag, 0.5), pictures) > 335


@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
def test_sqlite_journals_count_and_stay_untouched(tmp_path, journal):
    file = storage_of(write_bag(tmp_path / "bag", image_entries(PICTURES[:9]), "sqlite"))
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        late = database.execute("SELECT * FROM messages WHERE id > 3").fetchall()
        database.execute("DELETE FROM messages WHERE id > 3")
        database.executescript(f"VACUUM; PRAGMA journal_mode = {journal}; PRAGMA cache_size = 1")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", late[:3])
        database.execute("BEGIN")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", late[3:])
        left = shutil.copytree(tmp_path / "bag", tmp_path / "left")
    before = {path: path.read_bytes() for path in left.iterdir()}
    assert whole_frames(left) == 6
    assert before == {path: path.read_bytes() for path in left.iterdir()}


def test_a_sound_database_that_the_recorder_never_closed(tmp_path):
    file = storage_of(write_bag(tmp_path / "bag", image_entries(PICTURES[:3]), "sqlite"))
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.execute("UPDATE metadata SET metadata = 'version: 9\nmessage_count: 0'")
        assert whole_frames(file) == 3
        database.execute("INSERT INTO metadata SELECT 2, metadata_version, metadata FROM metadata")
    assert not open_recording(file).cut_off


def test_a_ros1_bag_that_is_still_active(tmp_path):
    """Its header points to no index, and its open chunk claims to be empty."""
    whole = write_bag(tmp_path / "a", image_entries(PICTURES[:5]), "ros1").read_bytes()
    data = bytearray(whole[: len(whole) * 9 // 10])
    struct.pack_into("<Q", data, data.index(b"index_pos=") + 10, 0)
    struct.pack_into("<II", data, data.index(b"size=") + 5, 0, 0)
    (tmp_path / "b.bag.active").write_bytes(data)
    assert whole_frames(tmp_path / "b.bag.active") == 4


def test_a_bad_chunk_loses_only_its_own_frames(tmp_path):
    path = write_mcap(tmp_path / "a.mcap", image_entries(PICTURES[:5]), "none", chunk_size=1)
    path.write_bytes(path.read_bytes().replace(PICTURES[2, 9].tobytes(), PICTURES[0, 9].tobytes()))
    recording = open_recording(path)
    assert np.array_equal([frame.image.to_bgr() for frame in recording], PICTURES[[0, 1, 3, 4]])
    assert "a.mcap is damaged" in recording.cut_off


def test_a_cut_video_says_so_whatever_the_stride(tmp_path):
    recording = open_recording(cut(write_video(tmp_path / "a.avi", 30, size=(320, 240))), stride=7)
    list(recording)
    assert "of its 30 frames" in recording.cut_off
