"""Which pipelines the watchdog expects, across their restarts and its own."""

import pytest

from amr_trt.core.health import CAMERA, MODEL, Fault, Health, Part, State
from amr_trt.power.pipelines import Pipelines, Report


class Watch:
    """A sender is `CAMERA#PROCESS`, or `CAMERA#PROCESS!` if that camera has failed."""

    def __init__(self, config, path):
        self.config, self.path, self.now_s = config, path, 1000.0
        self.pipelines = Pipelines(config, path, "RESET", self.now_s)

    def restart(self, stored=None):
        self.pipelines.close()
        if stored is not None:
            self.path.write_bytes(stored)
        self.now_s = 0.0  # As after a reboot.
        self.pipelines = Pipelines(self.config, self.path, "RESET", self.now_s)

    def hear(self, sender, delay_s=0.0):
        camera, _, process = sender.rstrip("!").partition("#")
        health = Health((Part(CAMERA, camera, State.FAILED if "!" in sender else State.OK),))
        self.now_s += 0.001
        self.pipelines.hear(Report(health, f"/inference#{camera}{process}"), delay_s, self.now_s)

    def run(self, *senders, ticks=20, delay_s=0.0, publishers=0):
        for _ in range(ticks):
            for sender in senders:
                self.hear(sender, delay_s)
            self.now_s += 0.1
            sight = self.pipelines.sight(self.now_s, publishers)
        assert sight.speed_percent == (100 if sight.healthy else 10)
        return sight


@pytest.fixture
def watch(config, tmp_path):
    watch = Watch(config, tmp_path / "pipelines.json")
    yield watch
    watch.pipelines.close()


def test_one_pipeline_does_not_speak_for_another(watch):
    assert not watch.run().healthy
    assert watch.run("rear#1").healthy and not watch.run().healthy
    assert watch.run("rear#2").healthy and watch.run("rear#2", "front#1").healthy
    for senders, said in [
        (["rear#2!", "front#1"], "rear2: The camera rear is failed"),
        (["front#1"], "rear2: The pipeline is silent"),
        ([], "front1: The pipeline is silent"),
        (["front#2"], "run `RESET`"),
        (["front#2", "side#1"], "rear2: The pipeline is silent"),
    ]:
        sight = watch.run(*senders)
        assert not sight.healthy and sight.alarm and said in sight.text
    assert watch.run("front#2", "side#1", "rear#3").healthy


def test_a_restart_forgets_no_dead_pipeline_until_it_returns(watch):
    assert watch.run("front#1", "rear#1").healthy
    for survivor in ("front#1", "front#2", "front#3"):
        watch.restart()
        assert not watch.run(survivor, ticks=1).healthy
        assert "rear1: It ran before this start" in watch.run(survivor).text
    assert watch.run("front#3", "rear#2").healthy
    watch.restart()
    assert watch.run("front#3", "rear#2", ticks=1).healthy


def test_a_reset_forgets_the_dead_for_good_and_spares_the_blind(watch):
    watch.run("front#1", "rear#1", "side#1")
    watch.run("front#1", "side#1!")
    assert watch.pipelines.reset(watch.now_s) == ["/inference#rear1"]
    assert not watch.run("front#1", "side#1!").healthy
    watch.restart()
    assert watch.run("front#1", "side#1").healthy
    watch.run()
    assert len(watch.pipelines.reset(watch.now_s)) == 2 and not watch.run().healthy


def test_a_lone_pipeline_may_return_at_once_or_with_other_cameras(watch):
    watch.run("front#1")
    watch.run("front#2", ticks=2)
    watch.restart()
    assert not watch.path.exists() and watch.run("front#2").healthy
    assert watch.run("rear#1").healthy


@pytest.mark.parametrize("stored", [b"", b'{"format_version": 1, "pipelines": {"a": 1}}'])
def test_a_damaged_file_stands_for_two_pipelines(watch, stored):
    watch.restart(stored)
    sight = watch.run("front#1")
    assert not sight.healthy and f"Cannot read {watch.path}" in sight.text
    watch.restart()
    assert not watch.run("front#1").healthy and watch.run("front#1", "rear#1").healthy


def test_a_publisher_that_never_spoke_is_waited_for(watch):
    assert "Waiting for the pipeline" in watch.run("front#1", publishers=2).text
    watch.pipelines.hear_stranger("")
    assert watch.run("front#1", publishers=2).healthy
    assert not watch.run("front#1", publishers=3).healthy
    watch.pipelines.reset(watch.now_s)
    assert watch.run("front#1", publishers=3).healthy


@pytest.mark.parametrize(("delay_s", "said"), [(0.5, ""), (-0.5, ""), (4, "before"), (-4, "after")])
def test_a_report_counts_from_when_it_was_sent(watch, delay_s, said):
    sight = watch.run("front#1", delay_s=delay_s)
    assert sight.healthy == (not said) and said in sight.text
    assert watch.run(ticks=6).healthy == (delay_s == -0.5)


def test_a_respawn_during_our_own_stall_takes_the_place_of_the_dead(watch):
    watch.run("front#1")
    watch.now_s += 10
    watch.hear("front#2")
    watch.hear("front#1", delay_s=9)
    assert watch.run("front#2").healthy


def test_a_fault_is_named_before_what_only_waits(watch):
    silent = Part(CAMERA, "b", State.STALE, Fault.SILENT, "No frames.")
    health = Health((Part(MODEL, "a", State.STARTING, reason="Waiting."), silent))
    watch.pipelines.hear(Report(health, "/inference#1"), 0.0, watch.now_s)
    first, rest = watch.pipelines.sight(watch.now_s).text.split(" Also: ")
    assert first.endswith("No frames.") and rest.endswith("Waiting.")
