import random
import string

import pytest

from amr_trt.cli.main import main
from amr_trt.core.redaction import redact, redact_text


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://me:SECRET@cam.local:554/a", "rtsp://cam.local:554/***"),
        ("rtsp://SECRET@cam", "rtsp://cam/***"),
        ("rtsps://cam:7441/SECRET?enableSrtp", "rtsps://cam:7441/***"),
        ("rstp://cam?p=SECRET", "rstp://cam/***"),
        ("https://[::1]:8/a.onnx?sig=SECRET#SECRET", "https://[::1]:8/***"),
        ("rtsp://me:a@SECRET/c@10.0.0.2/a", "rtsp://10.0.0.2/***"),
        ("rtsp://10.0.0.2/a?p=a@SECRET", "rtsp://10.0.0.2/***"),
        ("rtsp://me:1234/SECRET@cam/a", "rtsp://***"),
        ("rtsp://me:SECRET", "rtsp://***"),
        ("rtsp:///SECRET", "rtsp://***"),
        ("rtsp:/me:SECRET@cam/a", "rtsp:/cam/***"),
        ("me:SECRET@cam/a", "***"),
        ("10.0.0.2/a?p=SECRET", "***"),
        (
            "gst://rtspsrc location='rtsp://cam/SECRET' user-pw=\"a ! SECRET\" latency=0 ! queue",
            "gst://rtspsrc location=rtsp://cam/*** user-pw=*** latency=0 ! queue",
        ),
        ("gst://souphttpsrc cookies=SECRET ! jpegdec", "gst://souphttpsrc cookies=*** ! jpegdec"),
    ],
)
def test_only_the_scheme_host_and_port_show(address, shown):
    assert redact(address) == shown == redact(shown)
    assert redact_text(f"{shown} is silent.") == f"{shown} is silent."
    for message in f"Cannot read {address}: it is gone.", f"`a` is {address!r}; it is gone.":
        assert "SECRET" not in redact_text(message) and redact_text(message).endswith("is gone.")


@pytest.mark.parametrize(
    "source",
    ["rtsp//cam/SECRET", "10.0.0.2/SECRET", "rtspsrc user-pw=SECRET", "gst://a user-pw = SECRET"],
)
def test_a_mistyped_source_is_hidden(source):
    assert "SECRET" not in redact(source)


@pytest.mark.parametrize(
    "harmless",
    [
        "/dev/v4l/by-id/usb-Maker_1.0-video-index0",
        "../clips/dock 1.mp4",
        "csi://0",
        "rtsp://cam:554/",
        "hf://owner/name@0123abc/onnx/model.onnx",
        "gst://v4l2src device=/dev/video0 ! video/x-raw,width=640, framerate=30/1 ! queue",
    ],
)
def test_what_holds_no_secret_stays(harmless):
    assert redact(harmless) == harmless
    assert redact_text(advice := f"Give {harmless}, or rtsp://HOST/PATH.") == advice


def test_a_file_keeps_its_name(tmp_path):
    (video := tmp_path / "12:30@dock.mp4").touch()
    assert redact(str(video)) == redact_text(str(video)) == str(video)


def test_any_password_in_any_place():
    chance = random.Random(0)
    forms = "rtsp://me:{}@cam/a", "rtsp://cam/{}", "https://cam/a?p={}", "rtsp://me:{}@10.0.0.2"
    for _ in range(3000):
        noise = ["".join(chance.choices(string.punctuation + " 1a", k=3)) for _ in range(2)]
        address = chance.choice(forms).format("SECRET".join(noise))
        assert "SECRET" not in redact(address) + redact_text(f"It is {address!r}.")


@pytest.mark.parametrize("words", ["replay {} --out out", "build --model {}", "build {}", "{}"])
def test_no_command_quotes_an_address(words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(words.format("rtsp://me:SECRET@127.0.0.1/SECRET?p=SECRET").split()) == 2
    assert "SECRET" not in str(capsys.readouterr())
