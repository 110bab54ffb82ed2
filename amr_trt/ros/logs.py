"""Messages for the user, through a node's logger, and so to /rosout."""

import logging
from time import monotonic

from rclpy.node import Node

from amr_trt.core.errors import one_line
from amr_trt.core.redaction import redact_text

REPEAT_S = 5.0


class RosHandler(logging.Handler):
    """For the rooms that know nothing of ROS."""

    def __init__(self, node: Node) -> None:
        super().__init__(logging.INFO)
        self._logger = node.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        message = one_line(redact_text(record.getMessage()))
        # rclpy binds a severity to each line of source, so one call cannot serve both.
        if record.levelno >= logging.WARNING:
            self._logger.warning(message)
        else:
            self._logger.info(message)


class Problems:
    """A trouble that can come with every frame: warned of at a limited rate, and remembered."""

    def __init__(self, node: Node) -> None:
        self._logger = node.get_logger()
        self._message, self._seen_s = "", -REPEAT_S
        self._warned_s: dict[str, float] = {}

    def add(self, message: str) -> None:
        self._message, self._seen_s = one_line(message), monotonic()
        # Each cause has its own limit, so that one does not hide another. Numbers are no cause.
        cause = "".join(letter for letter in self._message if not letter.isdigit())
        recent = {c: at for c, at in self._warned_s.items() if self._seen_s - at < REPEAT_S}
        if cause not in recent and len(recent) < 16:
            recent[cause] = self._seen_s
            self._logger.warning(self._message)
        self._warned_s = recent

    @property
    def recent(self) -> str:
        return self._message if monotonic() - self._seen_s < REPEAT_S else ""
