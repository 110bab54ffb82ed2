"""The three nodes' parameters together, and the pipeline that they describe."""

from collections.abc import Callable, Sequence

from rclpy.node import Node
from sensor_msgs.msg import CameraInfo

from amr_trt.core.errors import UserError
from amr_trt.core.options import Option
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.ros.calibration import calibration_message
from amr_trt.ros.inference import InferenceParameters
from amr_trt.ros.parameters import Parameters, values_for
from amr_trt.ros.postprocess import PostprocessParameters
from amr_trt.ros.preprocess import PreprocessParameters
from amr_trt.scene.config import SCENE_OPTIONS
from amr_trt.tasks.boxes.masking import PeopleSearch

_AUTOSTART = {"autostart": Option(bool, True, "Configure and activate without being told to.")}


class Settings:
    """`origin` says which file holds a key. Plain nodes serve, where nothing is to run."""

    def __init__(self, nodes: Sequence[Node], origin: Callable[[str], str]) -> None:
        preprocess, inference, postprocess = nodes
        self._origin = origin
        self.preprocess = PreprocessParameters(preprocess, origin)
        self.inference = InferenceParameters(inference, origin)
        self.postprocess = PostprocessParameters(
            postprocess, origin, self.preprocess.names, self.inference.names
        )
        self.all: list[Parameters] = [self.preprocess, self.inference, self.postprocess]
        for parameters in self.all:
            parameters.declare(_AUTOSTART, fixed=_AUTOSTART)
        for parameters in self.all:
            parameters.check_known(self.all)

    def config(self) -> PipelineConfig:
        self.inference.check()
        self.preprocess.check()
        self.postprocess.check(self.preprocess.names)
        return self.unchecked()

    def unchecked(self) -> PipelineConfig:
        models = tuple(
            ModelConfig(name, **self.inference.of_model(name), **selection)
            for name, selection in self.postprocess.selections(self.postprocess.values).items()
        )
        cameras, lidars = self.preprocess.cameras(), self.postprocess.lidars()
        return PipelineConfig(cameras, models, lidars=lidars, **self.inference.of_process())

    def calibrations(self, config: PipelineConfig) -> dict[str, CameraInfo]:
        """Of the cameras that we publish, and that have one. Their scene may be off."""
        found = {}
        for camera in config.cameras:
            own = values_for(camera.name, SCENE_OPTIONS, self.postprocess.values)
            if camera.source and camera.publish and own["calibration"]:
                rectified = own["rectified"] is True  # A device has no topic to say so.
                found[camera.name] = calibration_message(own["calibration"], rectified)
        return found

    def people_search(self) -> PeopleSearch | None:
        """With `mask_people`. What any camera calls a person is masked in all of them."""
        values = self.postprocess.values
        lists = (values[key] for key in values if key.rpartition(".")[2] == "people_classes")
        names = tuple(sorted({name for labels in lists for name in labels}))
        return PeopleSearch(names) if self.inference.values["mask_people"] else None

    def located(self, error: UserError) -> UserError:
        """An error that starts with a key, with the file that holds that key."""
        if str(error).startswith("`"):
            return UserError(f"{self._origin(str(error).split('`')[1])}: {error}")
        return error
