"""A stage's lifecycle node, which logs a failed transition and refuses an invalid one."""

import traceback
from collections.abc import Callable
from typing import Any

from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn

from amr_trt.core.errors import GpuFault, UserError
from amr_trt.core.redaction import redact_text

UNCONFIGURED, INACTIVE, ACTIVE = "unconfigured", "inactive", "active"


class StageNode(LifecycleNode):
    """`move` is told the state that the node is going to, and raises to keep it from there."""

    def __init__(self, name: str, move: Callable[["StageNode", str], None], **options: Any) -> None:
        self._move = move
        super().__init__(name, **options)

    @property
    def state(self) -> str:
        return str(self._state_machine.current_state[1])

    def on_configure(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._go("configure", INACTIVE)

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._go("activate", ACTIVE)

    def on_deactivate(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._go("deactivate", INACTIVE)

    def on_cleanup(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._go("clean up", UNCONFIGURED)

    def on_shutdown(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._go("shut down", UNCONFIGURED)

    def _go(self, verb: str, state: str) -> TransitionCallbackReturn:
        """rclpy would swallow the exception."""
        try:
            self._move(self, state)
        except Exception as error:
            expected = isinstance(error, (UserError, GpuFault))
            self.get_logger().error(
                f"Cannot {verb}: {error if expected else redact_text(traceback.format_exc())}"
            )
            return TransitionCallbackReturn.FAILURE
        return TransitionCallbackReturn.SUCCESS

    def _LifecycleNodeMixin__change_state(self, transition_id: int) -> TransitionCallbackReturn:
        """On an invalid transition rclpy raises, which ends the executor. It has no public hook."""
        valid = {entry[0]: entry[1] for entry in self._state_machine.available_transitions}
        if transition_id not in valid:
            self.get_logger().warning(
                f"Refused transition {transition_id}: the node is {self.state}, and from there "
                f"can do {' or '.join(valid.values()) or 'nothing'}."
            )
            return TransitionCallbackReturn.FAILURE
        return super()._LifecycleNodeMixin__change_state(transition_id)
