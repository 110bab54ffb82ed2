"""The incident recorder: it saves the last seconds on a fault, or when a service asks."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.serialization import serialize_message
from std_srvs.srv import Trigger

from amr_trt.core.errors import UserError
from amr_trt.core.health import Health
from amr_trt.ros import link
from amr_trt.ros.middleware.unspun import UnspunService
from amr_trt.ros.node import DIAGNOSTICS_PERIOD_S, OK, WARN
from amr_trt.ros.settings import Settings
from amr_trt.ros.taps import Taps
from amr_trt.ros.wiring import StageNodes, Wiring
from amr_trt.sources.bags.incidents import IncidentFolder, NoFrames, Onsets, check_frames
from amr_trt.sources.bags.masked import mask_people
from amr_trt.sources.bags.message import Topic
from amr_trt.sources.bags.ring import Entry, Ring

SERVICE = "save_incident"
_LAST_SAVE_S = 10.0  # A disk that hangs must not keep a dead pipeline from restarting.
_EXPIRY_PERIOD_S = 60.0
_SHORT = "Even with its frames thinned out, `incident_s` does not fit. Raise `incident_mib`."

log = logging.getLogger(__name__)


class Recorder:
    """The health thread reads the service: a save must not hold up the executor's timers."""

    def __init__(self, nodes: StageNodes, settings: Settings) -> None:
        self._nodes, node, values = nodes, nodes.inference, settings.inference.values
        self._settings, self._masks = settings, values["mask_people"]
        folder = Path(values["incident_folder"]).expanduser()
        self._folder = IncidentFolder(
            folder, values["incident_folder_mib"] * 2**20, values["incident_days"]
        )
        self._expiry_s, self._unexpired, self._unmaskable = 0.0, "", ""
        self._ring = Ring(values["incident_s"], values["incident_mib"] * 2**20, self._stamps_in_use)
        name = node.resolve_topic_name(link.HEALTH_TOPIC)
        self._health = Topic(name, "diagnostic_msgs/msg/DiagnosticArray")
        self._onsets = Onsets()
        self._taps: Taps | None = None
        self._saver = ThreadPoolExecutor(1, "incident")
        self._saving: Future[Any] | None = None
        self._ending: threading.Thread | None = None
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._due_s, self._newest, self._trouble = 0.0, "", ""
        self._service = UnspunService(node, Trigger, SERVICE)

    def watch(self, wiring: Wiring | None) -> None:
        """Each pipeline, before its first frame, and None once that is about to close."""
        if wiring:
            self._taps = Taps(self._ring, wiring, self._nodes, self._settings.people_search())
        elif self._taps:
            self._taps.let_go()

    def observe(self, health: Health, message: DiagnosticArray) -> None:
        """Faults that begin during a save share the next file."""
        self._ring.add(self._health, serialize_message(message))
        self._ring.trim()
        if self._taps:
            self._taps.notice_changes()
            if (unmaskable := self._taps.unmaskable()) not in ("", self._unmaskable):
                log.warning("%s", unmaskable)
            self._unmaskable = unmaskable
        self._onsets.observe(health, monotonic())
        if monotonic() >= self._due_s:
            self._due_s = monotonic() + DIAGNOSTICS_PERIOD_S
            self._publisher.publish(DiagnosticArray(header=message.header, status=[self._status()]))
        if self._ending or (self._saving and not self._saving.done()):
            return
        if reason := self._onsets.take():
            self._saving = self._saver.submit(self._save_faults, reason)
        elif call := self._service.take():
            self._saving = self._saver.submit(self._answer, call[1])
        elif monotonic() >= self._expiry_s:
            self._expiry_s = monotonic() + _EXPIRY_PERIOD_S
            self._saving = self._saver.submit(self._expire)

    def end(self, error: BaseException, then: Callable[[BaseException], None]) -> None:
        """For a fault that stops the pipeline. `then` may end the process, so it waits."""

        def save_last() -> None:
            try:
                sleep(2 * link.PERIOD_S)  # For health to name the fault.
                wait([self._saver.submit(self._save, f"Stopped: {error!r}")], _LAST_SAVE_S)
            finally:
                then(error)

        thread = threading.Thread(target=save_last, name="last incident", daemon=True)
        thread.start()
        self._ending = thread

    def close(self) -> None:
        if self._ending:
            self._ending.join()
        elif reason := self._onsets.take():
            self._saver.submit(self._save, reason)
        self._saver.shutdown()
        self._service.close()
        del self._ring, self._taps  # The frames go now, and not at some later collection.

    def _expire(self) -> None:
        self._unexpired = self._folder.expire()

    def _stamps_in_use(self) -> set[int]:
        return self._taps.stamps_in_use() if self._taps else set()

    def _status(self) -> DiagnosticStatus:
        """Never ERROR, which means that the robot cannot see."""
        held_s, held_bytes = self._ring.fill()
        trouble = self._trouble or self._unexpired or self._unmaskable
        trouble = trouble or _SHORT * self._ring.is_short
        values = {
            "held_s": f"{held_s:.1f}",
            "held_mib": f"{held_bytes / 2**20:.1f}",
            "newest": self._newest,
        }
        return DiagnosticStatus(
            level=WARN if trouble else OK,
            name=f"{self._nodes.inference.get_fully_qualified_name()}: incidents",
            message=trouble or "OK",
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )

    def _answer(self, caller: Any) -> None:
        outcome = self._save(SERVICE)
        response = Trigger.Response(success=isinstance(outcome, Path), message=_text(outcome))
        self._service.answer(caller, response)

    def _save_faults(self, reason: str) -> None:
        if isinstance(self._save(reason), NoFrames):  # A camera that is late at boot may yet die.
            self._onsets.forget_taken()

    def _save(self, reason: str) -> Path | Exception:
        try:
            entries = self._masked(self._ring.snapshot()) if self._masks else self._ring.snapshot()
            setups = self._taps.setups(entries) if self._taps else []
            setups.sort(key=lambda setup: f"camera {setup.camera}:" not in reason)
            path = self._folder.save(entries, reason, setups, self._masks)
        except Exception as error:  # An aid must not stop the detections.
            log.warning("%s", trouble := f"No incident was saved. {_text(error)}")
            if not isinstance(error, NoFrames):  # The camera's own status says that.
                self._trouble = trouble
            return error.with_traceback(None)  # That would hold on to the frames.
        self._newest, self._trouble = _text(path), ""
        log.info("Saved %s (%s)", path, reason)
        return path

    def _masked(self, entries: Sequence[Entry]) -> deque[Entry]:
        check_frames(entries)
        setups = self._taps.setups(entries) if self._taps else []
        bit_depths = {setup.settings["topic"]: setup.settings["bit_depth"] for setup in setups}
        return mask_people(entries, bit_depths, [t for s in setups for t in s.masks.values()])


def _text(outcome: Path | Exception) -> str:
    return str(outcome) if isinstance(outcome, (Path, UserError)) else repr(outcome)
