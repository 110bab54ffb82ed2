import os
from pathlib import Path

import pytest

from amr_trt.core.files import migrated
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.update.state import Update, UpdateState
from amr_trt.power import limit_memory, state_file
from amr_trt.power.levers import Original, read_original, record_path

# As the first release wrote them, under these names.
UPDATES = """{"format": 1, "models": {"": {"configured": "v1.yaml", "configured_sha256": "",
"updates": [{"model": "v2.yaml", "int8_model": "", "sha256": "ab", "int8_sha256": ""}]}}}"""
POWER = '{"format_version": 1, "mode": 0, "gpu_hz": 1300500000, "tried_modes": [2], "rung": 3}'
LIMITS = """{"format_version": 1, "sources":
{"speed_limit/zones": {"limit": 30.0, "percentage": true, "publishers": ["01"]}}}"""
STORED = {
    "state/inference.json": UPDATES,
    "watchdog/8a5edab282632443.json": POWER,
    "watchdog/limits-dc6c1bc48064e661.json": LIMITS,
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AMR_TRT_CACHE", str(folder := tmp_path / "cache"))
    for name, text in STORED.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def old(cache):
    return cache / "state/inference.json"


@pytest.fixture
def new(own_state):
    return own_state / "state/inference.json"


def test_what_the_first_release_stored_outlasts_its_cache(cache, monkeypatch):
    settings = ModelConfig(model="v1.yaml")
    config = PipelineConfig(models=(settings,), model_folder="models")
    for _ in range(2):
        assert UpdateState(config).updates(settings) == (Update("v2.yaml", "", "ab"),)
        power = read_original(record_path(Path("/")))
        assert power == Original(0, 1300500000, (2,), 3)
        limits = state_file.WatchdogFile(state_file.state_path("limits", "0 /watchdog"))
        assert limits.load(limit_memory._parse) == (
            {"speed_limit/zones": (30, True, {"01"})},
            set(),
        )
        assert not list(cache.rglob("*.json"))
        monkeypatch.setenv("AMR_TRT_CACHE", str(cache / "cleared"))


def test_a_pipeline_without_updates_moves_nothing(old):
    UpdateState(PipelineConfig())
    assert old.exists()


@pytest.mark.parametrize(("owner", "step"), [(os, "fsync"), (Path, "replace"), (Path, "unlink")])
def test_a_move_that_was_cut_short_is_finished(old, new, monkeypatch, owner, step):
    def killed(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, killed)
        migrated(new)
    assert migrated(new).read_text() == UPDATES
    assert list(new.parent.iterdir()) == [new] and not old.exists()


def test_of_two_copies_the_state_folders_wins(old, new):
    new.parent.mkdir()
    new.write_text("later")
    assert migrated(new).read_text() == "later"


def test_a_copy_in_a_read_only_cache_never_comes_back(old, new, monkeypatch):
    def unlink(path, missing_ok=False, usual=Path.unlink):  # Root would ignore a folder's mode.
        if path == old:
            raise PermissionError
        usual(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", unlink)
    assert migrated(new).read_text() == UPDATES
    new.unlink()
    assert old.exists() and not migrated(new).exists()


def test_it_stays_in_use_where_it_cannot_be_moved(old, new, caplog):
    new.parent.touch()
    assert migrated(new) == old and old.exists() and "AMR_TRT_STATE" in caplog.text


def test_one_folder_may_be_both(cache, old, monkeypatch):
    monkeypatch.setenv("AMR_TRT_STATE", str(cache))
    assert migrated(old).read_text() == UPDATES
