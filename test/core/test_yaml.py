"""YAML's limits, and real files that come near them."""

from pathlib import Path

import pytest

from amr_trt.core.errors import UserError
from amr_trt.core.options import read_yaml


def chain(link, length):
    return "a0: &a0 {k: v}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {link.replace('*', f'*a{n}')}\n" for n in range(length)
    )


BAD = {
    "aliases": (chain("[*, *, *, *]", 20), "250,000 keys and values"),
    "merges": (chain("{<<: [*, *, *, *]}", 12), "250,000 keys and values"),
    "a long text, repeated": (f"a: &a {'x' * 2**20}\nb: [*a, *a, *a, *a]", "4 MiB"),
    "many values": ("a: [" + "a," * 1_900_000 + "]", "250,000 keys and values"),
    "nesting": ("a: " + "[" * 10**6, "32 levels"),
    "nesting by aliases": (chain("[*]", 40), "32 levels"),
    "itself": ("a: &a {b: *a}", r"`\*a` names no value"),
    "no anchor": ("a: *b", r"`\*b` names no value"),
    "a repeated key": ("a: {b: 1, c: b, b: 2}", "`b` appears twice"),
    "a long number": ("a: " + "1:" * 10**6 + "1", "not a valid int"),
    "a huge float": ("a: " + "1:" * 1000 + "1.0", "not a valid float"),
    "a date": ("\na: 2026-13-45", "line 2: '2026-13-45' is not a valid timestamp"),
    "NUL": ('a: "x\\0"', "NUL"),
    "code": ("a: !!python/name:os.getcwd", "line 1"),
    "a list as a key": ("[a]: 1", "line 1"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_cause(name):
    text, cause = BAD[name]
    with pytest.raises(UserError, match=cause):
        read_yaml(Path("a.yaml"), text.encode())


@pytest.mark.parametrize("tag", ["bool", "int", "float", "timestamp", "set", "omap", "map", "x"])
@pytest.mark.parametrize("value", ["maybe", "''", "[1]"])
def test_a_value_that_does_not_fit_its_tag(tag, value):
    with pytest.raises(UserError, match="line 1"):
        read_yaml(Path("a.yaml"), f"a: !!{tag} {value}".encode())


def test_a_file_with_no_end():
    with pytest.raises(UserError, match="4 MiB"):
        read_yaml(Path("/dev/zero"))


def test_anchors_and_long_lists_are_read():
    text = f"""
    base: &base {{rate: 5, topic: scan}}
    robot: {{local: {{layer: &layer {{<<: *base, rate: 1e1}}}}}}
    other: {{<<: *layer, topic: cloud}}
    labels: [{", ".join(f"class {n}" for n in range(22_000))}]
    """
    content = read_yaml(Path("a.yaml"), text.encode())
    assert content["other"] == {"rate": 10.0, "topic": "cloud"}
    assert content["robot"]["local"]["layer"] == {"rate": 10.0, "topic": "scan"}
    assert content["labels"][-1] == "class 21999"
