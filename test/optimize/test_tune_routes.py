"""Route expressions, and the parts of the command that need no GPU."""

import json

import pytest

from amr_trt.cli.main import main
from amr_trt.core.errors import UserError
from amr_trt.engines.recipe import Recipe
from amr_trt.optimize.tune.routes import KnobSpace, tensorrt_knobs

THEIRS = [
    {"option": "-fuse", "allowed_values": "-fuse=[on|off]", "default_value": "on", "help": ""},
    {"option": "-gen:tile", "allowed_values": "-gen:tile=[0|1|2]", "default_value": "1"},
]


def space(expression):
    return KnobSpace(expression, Recipe(), lambda: tensorrt_knobs(THEIRS))


def test_a_dry_run_lists_each_route_once_and_builds_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path))
    command = ["tune", "--dry-run", "--json", "--routes=-precision=[fp16|fp32] -aux_streams=[0|1]"]
    alone = ["default", "-precision=fp32", "-aux_streams=0", "-aux_streams=1"]
    assert main(command) == 0 and json.loads(capsys.readouterr().out) == alone
    assert main([*command, "--search", "full"]) == 0
    both = [f"-precision=fp32 -aux_streams={n}" for n in (0, 1)]
    assert json.loads(capsys.readouterr().out) == ["default", *alone[2:], *both]
    assert not list(tmp_path.iterdir())


def test_knobs_are_listed_with_the_values_that_the_flags_give(capsys):
    assert main(["tune", "--list-knobs", "--strongly-typed"]) == 0
    assert "-strongly_typed=[on|off]  (now on)" in capsys.readouterr().out


def test_tensorrts_knobs_become_a_build_route_beside_ours():
    routes = space("-fuse=[on|off] -fp32_layers=a*,b -gen:tile=[1|2]").routes("full")
    assert [route.changes.get("build_route") for route in routes] == [
        *(None, None, "-gen:tile=2", "-fuse=off", "-fuse=off -gen:tile=2")
    ]
    assert all(route.changes["fp32_layers"] == ("a*", "b") for route in routes[1:])


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("", "Write -knob=value"),
        ("-fuse=[on|off", "Write -knob=value"),
        ("-fuse=on|off", "Write -knob=value"),
        ("-fuse=on -fuse=off", "twice"),
        ("-fuse=[on|maybe]", r"expected one of \[on\|off\]"),
        ("-precison=fp16", "Did you mean `precision`"),
        ("-optimization_level=[3|6]", "expected 0 to 5"),
        ("-strongly_typed=1", "true or false"),
    ],
)
def test_a_bad_expression_is_refused_before_any_build(expression, message):
    with pytest.raises(UserError, match=message):
        space(expression)


def test_a_tensorrt_without_build_routes_says_so():
    with pytest.raises(UserError, match="offers no build routes"):
        KnobSpace("-fuse=[on|off]", Recipe(), list)
