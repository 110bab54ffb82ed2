"""Only `ros/middleware/` may reach below rclpy's public API, which is where an upgrade looks."""

import ast
import re

import pytest

from support.checkout import ROOT

PACKAGE = ROOT / "amr_trt"
MODULES = re.compile(r"rclpy\.(impl|type_support|_)")
MEMBERS = {"handle", "get_c_qos_profile"}
TEXT = re.compile(r"librcl|librmw|fastrtps_port|^FAST(DDS|RTPS)_\w+$|^CYCLONEDDS_URI$")
NOT_RCLPYS = {"_asdict", "_exit", "_fields", "_replace"}  # Python's own, and public.


def defined_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and on_self(node):
            yield node.attr


def on_self(attribute):
    return ast.unparse(attribute.value) in ("self", "super()")


def internals(source, uses_ros=True, inherited=frozenset()):
    """Where ROS is used, a private member that is neither the file's nor inherited counts too."""
    nodes, own = list(ast.walk(ast.parse(source))), {*defined_in(source), *NOT_RCLPYS}
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(MODULES.match, (prefix + alias.name for alias in node.names))
        elif isinstance(node, ast.Constant) and TEXT.search(str(node.value)):
            yield node.value
        elif isinstance(node, ast.FunctionDef) and re.match(r"_[A-Z]\w+__", node.name):
            yield node.name  # It overrides a name that its base class hides.
        elif isinstance(node, ast.Attribute) and uses_ros:
            ours = node.attr in own or (on_self(node) and node.attr in inherited)
            if node.attr in MEMBERS or (re.match("_[^_]", node.attr) and not ours):
                yield node.attr


def test_no_other_file_uses_them():
    sources = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
    in_ros = [path for path in sources if path.startswith("ros/")]
    inherited = {name for path in in_ros for name in defined_in(sources[path])}
    found = {
        path: names
        for path, source in sources.items()
        if (names := set(internals(source, path in in_ros, inherited)))
    }
    assert found.pop("ros/middleware/inbox.py")
    assert not {path: found[path] for path in found if not path.startswith("ros/middleware/")}


@pytest.mark.parametrize(
    "source",
    [
        "from rclpy.impl.implementation_singleton import rclpy_implementation",
        "from rclpy import _rclpy_pybind11",
        "subscription.handle.take_message(Image, True)",
        "node._parameter_overrides",
        "node._callbacks = []",
        "self._state_machine.current_state",
        "def _LifecycleNodeMixin__change_state(self): ...",
        "ctypes.CDLL('librcl.so')",
        "os.environ['FASTDDS_BUILTIN_TRANSPORTS'] = 'UDPv4'",
    ],
)
def test_each_kind_is_noticed(source):
    assert list(internals(source))
