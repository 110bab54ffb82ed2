"""One node's parameters, declared from option tables and checked by them."""

import array
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from rclpy.parameter import Parameter

from amr_trt.core.errors import UserError, suggest
from amr_trt.core.options import Option
from amr_trt.core.redaction import redact, redact_text
from amr_trt.pipeline.params_files import check_names
from amr_trt.ros.middleware.lifecycle import given_parameters

_ROS_OWN = ("use_sim_time", "start_type_description_service", "qos_overrides")
_NAMES = Option(str, (), "A name for each, if there are several.", many=True)


class Parameters:
    """Each of `each` also exists as `NAME.key`, for a camera or a model that differs."""

    def __init__(self, node: Node, origin: Callable[[str], str]) -> None:
        self.node, self._origin = node, origin
        self.options: dict[str, Option] = {}
        self.values: dict[str, Any] = {}
        self.given = {key: _plain(p) for key, p in given_parameters(node).items()}
        self._at_start: list[Any] = []

    def declare(
        self, options: Mapping[str, Option], each: Sequence[str] = (), fixed: Collection[str] = ()
    ) -> None:
        """Those in `fixed` keep their value for the life of the process."""
        for name in dict.fromkeys(("", *each)):
            for short, option in options.items():
                key = f"{name}.{short}" if name else short
                self.options[key] = option
                # `ros2 param dump` writes a name's unset keys as null.
                if key in self.given and not (name and self.given[key] == "null"):
                    self.values[key] = self._checked(key, self.given[key], f"{self._origin(key)}: ")
                elif not name:
                    self.values[key] = option.default
                # Dynamic typing lets `score: 1` and an empty list through, to our own check.
                descriptor = ParameterDescriptor(
                    description=option.help, dynamic_typing=True, read_only=short in fixed
                )
                value = self._told(key, self.values.get(key))
                self.node.declare_parameter(key, value, descriptor, ignore_override=True)
        self._at_start = list(self.values.values())

    def declare_names(self, key: str) -> tuple[str, ...]:
        """Of the cameras, the models or the lidars. The only one has an empty name."""
        self.declare({key: _NAMES}, fixed=[key])
        names: tuple[str, ...] = self.values[key]
        check_names(names, f"{self._origin(key)}: `{key}`")
        return names or ("",)

    def changed(self, changes: Sequence[Parameter]) -> dict[str, Any]:
        """What `values` would be."""
        values = dict(self.values)
        for change in (change for change in changes if change.name in self.options):
            key, value = change.name, _plain(change)
            if value is None:  # rclpy would undeclare it, for good.
                raise UserError(f'`{key}` cannot be unset. Give a value; for an empty list, [""].')
            checked = self._checked(key, value)
            if value == shown(key, self.values.get(key)):  # As `ros2 param load` sends it back.
                continue
            if _is_source(key) and re.search("[@?]", value) and redact(value) != value:
                raise UserError(
                    f"`{key}` has a login or a query, and a password in it would cross the network "
                    "for all to read. Set it in a parameter file."
                )
            values[key] = checked
        self.refuse_new_code(values)
        return values

    def refuse_new_code(self, values: dict[str, Any]) -> None:
        """Whoever starts the process may name code for it to run. Other nodes may not."""
        for key, value in values.items():
            if value not in self._at_start:
                self._refuse_code(key, value)

    def refuse_unless_live(self, values: dict[str, Any]) -> None:
        """A pipeline reads the other parameters only once, at configure."""
        for key, option in self.options.items():
            if values.get(key) != self.values.get(key) and not option.live:
                raise UserError(f"`{key}` is read at configure. Clean up all three nodes first.")

    def accept(self, values: dict[str, Any], changes: list[Parameter]) -> None:
        """rclpy stores and announces what `changes` holds after this."""
        self.values = values
        for place, change in enumerate(changes):
            value = self._told(change.name, _plain(change))
            if change.name in self.options and value != _plain(change):
                changes[place] = Parameter(change.name, value=value)

    def _told(self, key: str, value: Any) -> Any:
        """What ROS stores and announces."""
        return shown(key, value)

    def _refuse_code(self, key: str, value: Any) -> None:
        """A node whose parameters can name code raises `UserError` for those that do."""

    def _checked(self, key: str, value: Any, where: str = "") -> Any:
        option = self.options[key]
        # ROS cannot give an empty list a type, so it comes as no value, and users write [""].
        if option.many and value in (None, [""]):
            value = []
        return option.check(value, f"{where}`{key}`")

    def check_known(self, everyone: Sequence["Parameters"]) -> None:
        """A key under `/**`, or after `-p`, reaches all the nodes, and only one need know it."""
        for key, value in self.given.items():
            owners = [other for other in everyone if key in other.options]
            if key.partition(".")[0] in _ROS_OWN or self in owners:
                continue
            shared = any(key in owner.given and owner.given[key] == value for owner in owners)
            overridden = all(
                key in other.given and (other in owners or other.given[key] == value)
                for other in everyone
            )
            if shared or (owners and overridden):
                continue
            where = f"{self._origin(key)}: `{key}`"
            if owners:
                raise UserError(
                    f"{where} is set for the {self.node.get_name()} node. "
                    f"Move it to {owners[0].node.get_name()}."
                )
            known = dict.fromkeys(key for other in everyone for key in other.options)
            name, _, short = key.rpartition(".")
            if name and short in known and not any(k.startswith(f"{name}.") for k in known):
                names = list(dict.fromkeys(k.partition(".")[0] for k in known if "." in k))
                fix = suggest(name, names) if names else "List it there."
                raise UserError(
                    f"{where}: `{name}` is not in `cameras`, `models` or `lidars`. {fix}"
                )
            raise UserError(f"{where} is unknown. {suggest(key, [*known, _ROS_OWN[0]])}")


def values_for(name: str, options: Mapping[str, Option], values: dict[str, Any]) -> dict[str, Any]:
    """A camera's or a model's own values, and the shared ones where it has none."""
    return {key: values.get(f"{name}.{key}", values[key]) for key in options}


def shown(key: str, value: Any) -> Any:
    """As ROS is told it, since anyone on the network can read a parameter."""
    if isinstance(value, (list, tuple)):
        return [shown(key, item) for item in value] or [""]
    if not isinstance(value, str):
        return value
    return redact(value) if _is_source(key) or "://" in value else redact_text(value)


def _is_source(key: str) -> bool:
    return key.rpartition(".")[2] == "source"


def _plain(parameter: Parameter) -> Any:
    value = parameter.value
    return list(value) if isinstance(value, (array.array, tuple)) else value
