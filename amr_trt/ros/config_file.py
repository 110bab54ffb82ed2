"""A parameter file as the nodes would read it: by ROS's own parser, and their own checks."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rclpy.exceptions import InvalidNamespaceException, InvalidParameterTypeException
from rclpy.node import Node
from rclpy.parameter import Parameter

from amr_trt.core.backend import STAGES
from amr_trt.core.errors import UserError
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.params_files import ParamsFiles
from amr_trt.ros.middleware.start import cause_of, creating_nodes, private_context
from amr_trt.ros.settings import Settings


def read_config(path: Path, namespace: str, overrides: Mapping[str, Any]) -> PipelineConfig:
    """The nodes of a running robot may have the same names, so these serve and announce nothing."""
    ros_args = ["--ros-args", "--params-file", str(path), "-r", "/parameter_events:=~/_unheard"]
    files = ParamsFiles(ros_args)
    with ExitStack() as stack:
        try:
            context = private_context(stack, ros_args, str(path))
            nodes = []
            for name in STAGES:
                with creating_nodes():
                    node = Node(
                        name,
                        context=context,
                        namespace=namespace,
                        enable_rosout=False,
                        start_parameter_services=False,
                        parameter_overrides=[Parameter(k, value=v) for k, v in overrides.items()],
                    )
                stack.callback(node.destroy_node)
                nodes.append(node)
        except InvalidNamespaceException:
            raise UserError(
                f"`--namespace` is {namespace!r}, which ROS refuses. Correct it."
            ) from None
        except InvalidParameterTypeException as error:
            raise UserError(f"ROS refuses {path}: {cause_of(error)}. Correct it.") from None
        files.check_sections([node.get_fully_qualified_name() for node in nodes])
        return Settings(nodes, files.origin).unchecked()
