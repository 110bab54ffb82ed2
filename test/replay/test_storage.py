"""Golden runs and results outlast wrong inputs, second writers, interruptions and full disks."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from amr_trt.core.output import OutFolder
from amr_trt.replay import golden as reading
from amr_trt.replay import workers
from replay.test_suite import entry, run, write_suite

FILES = ("run.json", "detections.jsonl")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def before_renames_in(folder, monkeypatch, action):
    replace = os.replace

    def replacing(source, target):
        if Path(target).parent == folder:
            action()
        replace(source, target)

    monkeypatch.setattr(os, "replace", replacing)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_an_input_that_shares_no_frame_updates_nothing(replays):
    before = contents(golden := replays.golden())
    other = shutil.copy(next(Path(replays.pictures).iterdir()), replays.folder / "other.png")
    code, error = replays.against("--update", input=other)
    assert code == 2 and "shares no frame" in error and "afresh" in error
    assert contents(golden) == before and not (replays.folder / "new").exists()
    for name in FILES:
        (golden / name).unlink()
    assert replays.against("--update", input=other)[1]["status"] == "updated"


@pytest.mark.parametrize("busy", ["new", "golden"])
def test_an_update_needs_both_its_folders_to_itself(replays, busy):
    before = contents(golden := replays.golden())
    with OutFolder(replays.folder / busy, (), overwrite=True):
        code, error = replays.against("--update", "--score", 0.98)
        assert replays("reader", "--against", golden)[0] == 0
    assert code == 2 and "Another run" in error and contents(golden) == before


@pytest.mark.parametrize("full", ["new", "golden"])
def test_an_update_fails_only_if_the_golden_run_is_unchanged(replays, monkeypatch, full):
    before = contents(golden := replays.golden())
    before_renames_in(replays.folder / full, monkeypatch, fill_disk)
    code, said = replays.against("--update", "--score", 0.98)
    if full == "golden":
        assert code == 2 and "No space" in said and contents(golden) == before
    else:
        assert code == 0 and "No space" in said["notes"][-1] and contents(golden) != before
    assert not (replays.folder / "new").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_does_not_deny_an_update(replays, monkeypatch, number):
    replays.golden()
    before_renames_in(replays.folder / "new", monkeypatch, lambda: signal.raise_signal(number))
    assert replays.against("--update", "--score", 0.98)[1]["status"] == "updated"
    assert replays.against()[0] == 130


@pytest.mark.parametrize("moved", [(), FILES[:1], FILES[1:], FILES])
def test_an_update_that_the_first_release_left_half_done_opens(replays, moved):
    golden = replays.golden("--score", 0.98)
    assert replays("newer")[0] == 0
    (golden / ".accepted").mkdir()
    for name in FILES:
        shutil.copy(
            replays.folder / "newer" / name, golden / ("" if name in moved else ".accepted")
        )
    code, verdict = replays.against()
    assert code == 0 and not verdict["differences"]
    assert not replays.against("--update")[1]["reasons"] and set(contents(golden)) == set(FILES)


def test_a_reader_gets_one_run_though_an_update_comes_between_its_files(replays, monkeypatch):
    golden, current = replays.golden("--score", 0.98), reading.current
    assert replays("newer")[0] == 0
    waiting = list(FILES)

    def late(folder, name):
        while name == FILES[1] and waiting:
            (replays.folder / "newer" / waiting[-1]).replace(golden / waiting.pop())
        return current(folder, name)

    monkeypatch.setattr(reading, "current", late)
    with reading.Golden(golden) as stored:
        assert not waiting and stored.about["settings"]["score"] < 0.98


def test_results_may_lie_beside_their_input(replays):
    pictures = Path(replays.pictures)
    (pictures / "annotated.mp4").write_text("mine")
    before = contents(pictures)
    assert replays(pictures)[1]["frames"] == 12
    assert before.items() < contents(pictures).items()


def test_a_suite_is_one_writer_and_a_bag_that_cannot_run_keeps_its_results(replays):
    replays.golden()
    write_suite(replays, [entry("dock")])
    out = replays.folder / "out"
    for bag in ("dock", "of a killed suite"):
        (out / bag / ".accepted.partial/new").mkdir(parents=True)
    assert run(replays)[0] == 0 and not list(out.rglob(".*"))
    before = contents(out / "dock")
    with OutFolder(out, (), overwrite=True):
        code, error = run(replays, "--overwrite")
    assert code == 2 and "Another run" in error and (out / "junit.xml").exists()
    assert run(replays, "--overwrite", "--timeout", 0.01)[1]["dock"]["status"] == "error"
    assert contents(out / "dock") == before


def test_an_interrupted_suite_names_the_golden_run_that_it_replaced(replays, monkeypatch):
    golden, signals = replays.golden("--score", 0.98), [signal.SIGINT]
    suite, before = write_suite(replays, [entry("dock")]), contents(golden)
    before_renames_in(golden, monkeypatch, lambda: signals and os.kill(os.getpid(), signals.pop()))
    code, said, _ = replays.command("suite", suite, "--update", "--out", replays.folder / "out")
    assert code == 130 and "dock: Updated" in said
    assert (golden / "run.json").read_bytes() != before["run.json"]


def test_a_full_log_does_not_deny_a_suite_s_update(replays):
    suite = write_suite(replays, [entry("dock")])
    command = sys.executable, "-m", "amr_trt", "suite", suite, "--update"
    with open("/dev/full", "wb") as log:
        done = subprocess.run([*command, "--out", replays.folder / "out"], stdout=log)
    assert done.returncode == 0 and set(contents(replays.folder / "golden")) == set(FILES)


def test_a_verdict_is_not_kept_for_a_golden_run_that_came_after_it(replays, monkeypatch):
    golden, newer, run_child = replays.golden(), replays.folder / "newer", workers.run_child
    assert replays("newer", "--score", 0.98)[0] == 0
    write_suite(replays, [entry("dock")])

    def overtaken(*arguments):
        answer = run_child(*arguments)
        for name in FILES:
            (newer / name).replace(golden / name)
        return answer

    with monkeypatch.context() as patch:
        patch.setattr(workers, "run_child", overtaken)
        assert run(replays)[0] == 0
    assert not run(replays, "--resume")[1]["dock"]["skipped"]


@pytest.mark.parametrize(
    "words",
    [
        ("watchdog", "--simulate"),
        ("doctor", "--wait", 0),
        ("build",),
        ("track", "det.txt"),
    ],
    ids=lambda words: words[0],
)
def test_no_command_replaces_a_file_unasked(replays, words):
    (path := replays.folder / "mine.png").write_text("mine")
    code, _, error = replays.command(*words, "--out", path)
    assert code == 2 and "--overwrite" in error and path.read_text() == "mine"
