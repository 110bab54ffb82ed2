"""The builder's settings and users' own engines, on a GPU. Each test makes one build at most."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from amr_trt.cli.main import main
from amr_trt.core.errors import UserError
from support.models import LEVEL, manifest
from support.networks import CHAIN_SCORE, any_size, chain
from support.pipelines import config, detect, found, frame

pytestmark = pytest.mark.gpu
GREY = np.full((64, 64, 3), 100, np.uint8)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path))


def build(model, *flags):
    return main(["build", "--model", model, "--optimization-level", str(LEVEL), *map(str, flags)])


def described(engine, content, **keys):
    engine.write_bytes(content)
    digest = hashlib.sha256(content).hexdigest()
    keys = {"version": 1, "source": engine.name, "sha256": digest, "family": "yolox", **keys}
    engine.with_name("own.yaml").write_text(yaml.safe_dump(keys))
    return str(engine.with_name("own.yaml"))


def seen(model, picture=GREY, level=LEVEL, **settings):
    wanted = replace(config(model, "tensorrt", **settings), optimization_level=level)
    (result,) = detect(wanted, [frame(picture)])
    return found(result)


def test_a_users_engine_runs_with_or_without_metadata_or_says_why_not(tmp_path):
    engine = tmp_path / "own.engine"
    assert build(manifest(chain(tmp_path)), "--out", engine) == 0
    plan, score = engine.read_bytes(), pytest.approx(CHAIN_SCORE, abs=0.02)
    assert [each[:2] for each in seen(described(engine, plan))] == [("1", score)]
    prefix = json.dumps({"names": {"0": "pallet", "1": "person", "2": "cone"}}).encode()
    named = described(engine, len(prefix).to_bytes(4, "little") + prefix + plan)
    assert [each[:2] for each in seen(named)] == [("person", score)]
    with pytest.raises(UserError, match="built already"):
        seen(named, workspace_mib=64)
    other = described(engine, plan[:24] + bytes([7, 2, 3]) + plan[27:64])
    with pytest.raises(UserError, match=r"TensorRT 7\.2\.3, and this is tensorrt \d+\."):
        seen(other)


def test_one_dynamic_engine_serves_several_sizes(tmp_path):
    model, shapes = manifest(any_size(tmp_path)), ("1x3x32x32", "1x3x64x64", "2x3x128x128")
    engine = tmp_path / "own.engine"
    assert build(model, "--shapes", *shapes, "--out", engine) == 0
    plan, box = engine.read_bytes(), [pytest.approx([24, 8, 32, 16], abs=0.1)]
    picture = np.zeros((96, 128, 3), np.uint8)
    picture[8, 24] = 255
    assert [each[2] for each in seen(model, picture[:64, :64].copy(), shapes=shapes)] == box
    wide = described(engine, plan, input_size={"width": 128, "height": 96})
    assert [each[2] for each in seen(wide, picture)] == box
    with pytest.raises(UserError, match="takes shapes from"):
        seen(described(engine, plan, input_size={"width": 160, "height": 96}))


def test_sparsity_workspace_streams_a_library_and_the_timing_cache(tmp_path):
    maps = Path("/proc/self/maps").read_text().split()
    library = next(word for word in maps if "/libm.so" in word or "/libm-" in word)
    settings = {"sparsity": "require", "workspace_mib": 64, "aux_streams": 0, "plugins": (library,)}
    model = manifest(chain(tmp_path, channels=64, pruned=True))
    ((_, score, _),) = seen(model, level=2, **settings)  # Level 0 times nothing.
    assert score == pytest.approx(CHAIN_SCORE, abs=0.02)
    (timings,) = (tmp_path / "timings").iterdir()
    assert timings.stat().st_size > 300


def test_int8_finds_what_fp32_does(tmp_path):
    ((_, score, _),) = seen(manifest(chain(tmp_path, int8=True)))
    assert score == pytest.approx(CHAIN_SCORE, abs=0.02)


def test_what_this_machine_lacks_is_an_error_that_says_so(tmp_path, capsys):
    from amr_trt.engines.versions import VERSION

    model = manifest(chain(tmp_path))
    assert build(model, "--dla-core", 7) == 2 and "DLA cores" in capsys.readouterr().err
    if VERSION.startswith("tensorrt 8."):
        assert build(model, "--strongly-typed") == 2 and "TensorRT 10" in capsys.readouterr().err
        assert build(model, "--build-route=-a=b") == 2 and "11.1" in capsys.readouterr().err
