"""Publishers and services that our own threads work, on rclpy's bare handles."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rclpy.node import Node
from rclpy.qos import QoSProfile, qos_profile_services_default
from rclpy.type_support import check_is_valid_msg_type, check_is_valid_srv_type
from rclpy.waitable import NumberOfEntities, Waitable


class UnspunPublisher:
    """Any thread may open and close one while the node spins.

    The node's own publishers have event handlers, which its executor may be waiting on.
    """

    def __init__(self, node: Node, kind: Any, topic: str, qos: QoSProfile) -> None:
        self.kind = kind
        check_is_valid_msg_type(kind)
        with node.handle:
            self._handle: Any = _rclpy.Publisher(node.handle, kind, topic, qos.get_c_qos_profile())

    @property
    def readers(self) -> int:
        return int(self._handle.get_subscription_count())

    def publish(self, message: Any) -> None:
        self._handle.publish(message)

    def close(self) -> None:
        self._handle.destroy_when_not_in_use()


class UnspunService:
    """Its owner takes a call when it likes, with no executor, and answers from any thread."""

    def __init__(self, node: Node, kind: Any, name: str) -> None:
        self._kind = kind
        check_is_valid_srv_type(kind)
        with node.handle:
            qos = qos_profile_services_default.get_c_qos_profile()
            self._handle: Any = _rclpy.Service(node.handle, kind, name, qos)

    def take(self) -> tuple[Any, Any] | None:
        """The oldest request that waits, and its caller."""
        request, header = self._handle.service_take_request(self._kind.Request)
        return (request, header.request_id) if header else None

    def answer(self, caller: Any, response: Any) -> None:
        with suppress(RuntimeError, _rclpy.InvalidHandle):  # The caller has left, or we have.
            self._handle.service_send_response(response, caller)

    def close(self) -> None:
        self._handle.destroy_when_not_in_use()


class LateService(UnspunService, Waitable):
    """The node's executor calls `start` with a request. The answer goes out when the work ends.

    `respond` makes the response from the work's result. rclpy itself has no late answer but a
    coroutine, which would hold up the executor's shutdown.
    """

    def __init__(
        self,
        node: Node,
        kind: Any,
        name: str,
        start: Callable[[Any], "Future[Any]"],
        respond: Callable[[Any], Any],
    ) -> None:
        UnspunService.__init__(self, node, kind, name)
        Waitable.__init__(self, node.default_callback_group)
        self._node, self._start, self._respond = node, start, respond
        self._index = 0  # In the executor's wait set.
        node.add_waitable(self)

    def close(self) -> None:
        self._node.remove_waitable(self)
        super().close()

    # What an executor asks of a `Waitable`.

    def __enter__(self) -> None:
        self._handle.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._handle.__exit__(*exception)

    def get_num_entities(self) -> NumberOfEntities:
        return NumberOfEntities(num_services=1)

    def add_to_wait_set(self, wait_set: Any) -> None:
        self._index = wait_set.add_service(self._handle)

    def is_ready(self, wait_set: Any) -> bool:
        return bool(wait_set.is_ready("service", self._index))

    def take_data(self) -> tuple[Any, Any] | None:
        try:
            return self.take()
        except _rclpy.InvalidHandle:  # It was closed after the executor woke.
            return None

    async def execute(self, taken_data: tuple[Any, Any] | None) -> None:
        if taken_data:
            request, caller = taken_data
            self._start(request).add_done_callback(
                lambda work: self.answer(caller, self._respond(work.result()))
            )
