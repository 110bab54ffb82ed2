"""What a watchdog that starts makes of limits that it has not heard yet."""

import errno
import json
import time

import pytest

from amr_trt.core.errors import UserError
from amr_trt.power import state_file
from amr_trt.power.config import load_config
from amr_trt.power.limit_memory import LimitMemory, Sources, SpeedLimits

FORMAT_1 = {"zones": {"limit": 25.0, "percentage": True, "publishers": ["a"]}}
SLOW = "restricted"


class Watch:
    def __init__(self, config, path):
        self.config, self.path, self.memory = config, path, None
        self.publishers = {"zones": "a"}

    def start(self, stored=None):
        if self.memory:
            self.memory.close()
        if stored is not None:
            self.path.write_text(stored)
        sources = Sources(
            ["people"], ["zones", "doors"], "own", lambda s: frozenset(self.publishers.get(s, ""))
        )
        self.now_s, self.limits = 0.0, SpeedLimits(self.config)
        self.memory = LimitMemory(self.limits, sources, self.path, "RESET", self.now_s)
        return self

    def hear(self, source, percent):
        self.memory.hear(source, percent, True, self.now_s)
        return self

    def after(self, seconds, seeing=True):
        for _ in range(round(seconds * 10)):
            self.now_s += 0.1
            self.memory.tick(self.now_s, seeing)
        return SLOW if self.memory.restricts else self.limits.lowest(100)

    def until(self, done):
        """For the thread that writes. The watchdog's own clock stands still."""
        give_up_s = time.monotonic() + 30
        while not done():
            assert time.monotonic() < give_up_s
            self.memory.tick(self.now_s, True)
            time.sleep(0.005)


@pytest.fixture
def watch(config, tmp_path):
    watch = Watch(config, tmp_path / "limits.json")
    yield watch
    watch.memory.close()


def test_no_file_means_no_slow_zone(watch):
    assert watch.start().after(1) == SLOW and watch.after(2) == 100
    assert not watch.memory.faults() and not watch.memory.warnings()


def test_a_periodic_source_with_a_publisher_is_waited_for(watch):
    assert watch.start().after(30, seeing=False) == 100
    watch.publishers["people"] = "b"
    assert watch.after(100) == SLOW and "people" in watch.memory.warnings()[0]
    assert watch.hear("people", 60).after(1) == 60
    assert watch.start().after(5) == SLOW and not watch.path.exists()
    assert watch.memory.reset() == ["people"] and watch.after(1) == 100
    assert watch.start().after(5) == SLOW
    del watch.publishers["people"]
    assert watch.after(1) == 100


def test_a_zone_is_stored_at_once_and_the_last_of_a_burst_too(watch):
    watch.start().hear("zones", 25).until(watch.path.exists)
    assert json.loads(watch.path.read_text())["sources"] == FORMAT_1
    watch.hear("zones", 40).hear("zones", 30)
    assert watch.start().after(100) == 30
    watch.hear("zones", 0)
    assert watch.start().after(3) == 100 and not watch.path.exists()


def test_a_file_of_the_first_release_holds_while_its_publisher_runs(watch):
    assert watch.start(json.dumps({"format_version": 1, "sources": FORMAT_1})).after(100) == 25
    assert watch.memory.reset() == [] and watch.after(1) == 25
    watch.publishers["zones"] = "b"
    assert watch.start().after(3) == 100
    assert watch.start('{"format_version": 1, "sources": {}}').after(3) == 100


def altered(**changes):
    return json.dumps({"format_version": 1, "sources": {"zones": FORMAT_1["zones"] | changes}})


@pytest.mark.parametrize(
    "stored",
    [
        "",
        "\0" * 99,
        "[]",
        "null",
        altered()[:-9],
        altered(limit=None),
        altered(limit=False),
        altered(percentage="no"),
        altered(publishers="xyz"),
        '{"format_version": 1}',
        '{"format_version": 2, "sources": {}}',
    ],
)
def test_an_unreadable_file_restricts_until_its_source_speaks(watch, stored):
    assert watch.start(stored).hear("people", 100).after(100) == SLOW
    (fault,) = watch.memory.faults()
    assert f"Cannot read {watch.path}" in fault and "zones" in fault and "`RESET`" in fault
    assert watch.start().after(100) == SLOW and watch.memory.faults()
    assert watch.hear("zones", 40).after(0.1) == 40 and not watch.memory.faults()
    assert watch.start().after(3) == 40


def test_each_source_that_has_a_publisher_must_speak_or_be_reset(watch):
    watch.publishers["doors"] = "b"
    assert watch.start("").hear("zones", 0).after(100) == SLOW
    assert watch.memory.reset() == ["doors"] and watch.after(0.1) == 100
    assert watch.start().after(3) == 100


def test_a_folder_that_cannot_be_written_is_no_proof_of_no_zone(watch):
    watch.path.write_text("A file, where the folder should be.")
    watch.path /= "limits.json"
    for _ in range(2):
        assert watch.start().after(100) == SLOW and "Cannot write" in watch.memory.faults()[0]
        assert watch.hear("zones", 25).after(1) == 25
        assert "AMR_TRT_STATE" in watch.memory.warnings()[0]


def test_a_write_that_fails_is_named_distrusted_and_tried_again(watch, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    watch.start().after(3)
    with monkeypatch.context() as patch:
        patch.setattr(state_file, "atomic_write", full)
        watch.hear("zones", 25).until(watch.path.exists)
        assert "No space left" in watch.memory.warnings()[0]
        after_a_kill = watch.path.read_text()
    watch.now_s += 3
    watch.until(lambda: not watch.memory.warnings())
    assert json.loads(watch.path.read_text())["sources"] == FORMAT_1
    assert watch.start(after_a_kill).after(100) == SLOW


def test_a_periodic_source_must_be_a_source(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("{version: 1, speed_sources: [zones]}")
    assert load_config(path).speed_sources == ("zones",)
    path.write_text("{version: 1, periodic_sources: [speed_limit/peple]}")
    with pytest.raises(UserError, match="`periodic_sources` has 'speed_limit/peple'"):
        load_config(path)
