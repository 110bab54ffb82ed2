"""One node's parameters, declared from option tables and checked by them."""

import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from rclpy.parameter import Parameter

from amr_trt.frames.errors import UserError, suggest
from amr_trt.frames.options import Option
from amr_trt.sources.camera import redact

_ROS_OWN = ("use_sim_time", "start_type_description_service", "qos_overrides.")


class Parameters:
    """Each of `each` also exists as `NAME.key`, for a camera or a model that differs."""

    def __init__(self, node: Node, origin: Callable[[str], str]) -> None:
        self.node, self._origin = node, origin
        self.options: dict[str, Option] = {}
        self.values: dict[str, Any] = {}
        self.given = {key: _plain(p) for key, p in node._parameter_overrides.items()}

    def declare(
        self, options: Mapping[str, Option], each: Sequence[str] = (), read_only: bool = False
    ) -> None:
        for name in dict.fromkeys(("", *each)):
            for short, option in options.items():
                key = f"{name}.{short}" if name else short
                self.options[key] = option
                if key in self.given:
                    self.values[key] = self._checked(key, self.given[key], f"{self._origin(key)}: ")
                elif not name:
                    self.values[key] = option.default
                value = self.values.get(key)
                # Dynamic typing lets `score: 1` and an empty list through, to our own check.
                descriptor = ParameterDescriptor(
                    description=option.help, dynamic_typing=True, read_only=read_only
                )
                shown = (list(value) or None) if isinstance(value, tuple) else value
                if short == "source" and shown:
                    shown = redact(str(shown))  # Anyone on the network can read a parameter.
                self.node.declare_parameter(key, shown, descriptor, ignore_override=True)

    def changed(self, changes: Sequence[Parameter]) -> dict[str, Any]:
        """What `values` would be. Unsetting a name's own value brings back the shared one."""
        values = dict(self.values)
        for change in (change for change in changes if change.name in self.options):
            if change.value is None and "." in change.name:
                values.pop(change.name, None)
            else:
                values[change.name] = self._checked(change.name, _plain(change))
        return values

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
            if key.startswith(_ROS_OWN) or self in owners:
                continue
            if any(key in owner.given for owner in owners) and (
                any(owner.given.get(key) == value for owner in owners)
                or all(key in other.given for other in everyone)
            ):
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
                raise UserError(f"{where}: `{name}` is in neither `cameras` nor `models`. {fix}")
            raise UserError(f"{where} is unknown. {suggest(key, [*known, _ROS_OWN[0]])}")


def values_for(name: str, options: Mapping[str, Option], values: dict[str, Any]) -> dict[str, Any]:
    """A camera's or a model's own values, and the shared ones where it has none."""
    return {key: values.get(f"{name}.{key}", values[key]) for key in options}


def _plain(parameter: Parameter) -> Any:
    value = parameter.value
    return list(value) if isinstance(value, (array.array, tuple)) else value
