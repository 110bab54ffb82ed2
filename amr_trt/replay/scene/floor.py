"""Moved."""

from amr_trt.replay.scene.settings import floor_config as floor_config
from amr_trt.replay.store import describe_floor as describe_floor
