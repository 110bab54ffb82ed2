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


def internals(source, uses_ros=True):
    """In a file that uses ROS, a private member that the file does not define is taken for one."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if is_set_on_self(node)} | NOT_RCLPYS
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(MODULES.match, (prefix + alias.name for alias in node.names))
        elif isinstance(node, ast.Constant) and TEXT.search(str(node.value)):
            yield node.value
        elif isinstance(node, ast.FunctionDef) and re.match(r"_[A-Z]\w+__", node.name):
            yield node.name  # It overrides a name that its base class hides.
    for name in (node.attr for node in attributes if uses_ros):
        if name in MEMBERS or (re.match("_[^_]", name) and name not in own):
            yield name


def is_set_on_self(attribute):
    return isinstance(attribute.ctx, ast.Store) and ast.unparse(attribute.value) == "self"


def test_no_other_file_uses_them():
    paths = set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("ros/middleware/*.py"))
    found = {
        str(path.relative_to(PACKAGE)): names
        for path in paths
        if (names := set(internals(path.read_text(), path.is_relative_to(PACKAGE / "ros"))))
    }
    assert len(paths) > 100 and not found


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
