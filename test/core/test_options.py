from dataclasses import dataclass

import pytest

from amr_trt.core.errors import UserError
from amr_trt.core.options import Option, check_section, options_of, required_setting, setting


@dataclass(frozen=True, kw_only=True)
class Wheels:
    count: int = setting(2, "How many.", choices=(2, 4))


@dataclass(frozen=True)
class Robot(Wheels):
    name: str = required_setting("a word for it.")
    serial: str = ""
    size_m: tuple[float, ...] = setting((), "Its sides.", between=(0, 3), live=True)


def test_a_declaration_gives_both_the_default_and_the_option():
    assert list(options_of(Robot).items()) == [
        ("count", Option(int, 2, "How many.", (2, 4))),
        ("name", Option(str, None, "a word for it.")),
        ("size_m", Option(float, (), "Its sides.", between=(0, 3), many=True, live=True)),
    ]
    assert Robot(**check_section({"name": "a"}, options_of(Robot), "file")) == Robot("a")
    with pytest.raises(UserError, match="`name` is missing"):
        check_section({}, options_of(Robot), "file")


def test_a_table_has_the_keys_that_are_asked_for_and_in_their_order():
    assert list(options_of(Robot, "size_m", "count")) == ["size_m", "count"]
    with pytest.raises(KeyError):
        options_of(Robot, "serial")
