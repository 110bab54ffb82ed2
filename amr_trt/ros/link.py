"""The two topics between the pipeline and the watchdog, as DiagnosticArray.

Each side sends every `PERIOD_S`, by a steady clock, so silence means that it is dead.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.exceptions import InvalidTopicNameException
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.validate_full_topic_name import validate_full_topic_name

from amr_trt.core.errors import printable
from amr_trt.core.health import CAMERA, LIDAR, MODEL, Fault, Health, Order, Part, State
from amr_trt.power.pipelines import Report

HEALTH_TOPIC, RUNG_TOPIC = "health", "rung"
STANDBY_SERVICE = "standby"  # std_srvs/SetBool
PERIOD_S = 0.1
# Not latched: an old message must not pass for a sign of life.
QOS = QoSProfile(depth=1, reliability=ReliabilityPolicy.RELIABLE)

LIMIT_TOPIC = "speed_limit"
LIMIT_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
# As a limit's `frame_id`, which Nav2 does not read, so that we never take our own for a source's.
FROM_WATCHDOG, FROM_PIPELINE = "amr_trt_watchdog", "amr_trt_pipeline"

_PIPELINE, _RUNG = "pipeline", "rung"


@dataclass(frozen=True)
class Fallback:
    """What the pipeline sends if the watchdog is lost. The defaults serve until one has spoken."""

    topic: str = LIMIT_TOPIC
    percent: float = 10.0
    sources: tuple[str, ...] = ()  # Topics whose limit may be lower still.


@dataclass(frozen=True)
class BoardNews:
    """What the watchdog tells only so that the live view can show it. `reason` is the rung's."""

    speed_percent: float
    cause: str
    temp_c: float | None = None
    watts: float | None = None
    reason: str = ""


def pack_health(health: Health) -> DiagnosticArray:
    level = DiagnosticStatus.OK if health.seeing else DiagnosticStatus.WARN
    values = {**asdict(health.order), "standby": health.standby}
    whole = _status(_PIPELINE, level, "Seeing." if health.seeing else "Not seeing.", values)
    return DiagnosticArray(status=[whole, *map(part_status, health.parts)])


def unpack_health(message: DiagnosticArray) -> Health:
    """Raises ValueError for a message that is not ours."""
    try:
        whole = _values(message, _PIPELINE)
        parts = (s for s in message.status if s.name.partition(" ")[0] in (CAMERA, LIDAR, MODEL))
        return Health(tuple(map(_part, parts)), _order(whole), _flag(whole["standby"]))
    except KeyError as error:
        raise ValueError(f"it has no {error}") from None


def pack_report(report: Report) -> DiagnosticArray:
    message = pack_health(report.health)
    message.header.frame_id = report.sender
    values = {
        "use_sim_time": report.simulated,
        "clock_silent_s": round(report.clock_silent_s, 1),
        "watchdog_loss": report.watchdog_loss,
        "image_topics": " ".join(report.image_topics),
        "image_publishers": report.image_publishers,
        "opens_camera": report.opens_camera,
    }
    message.status[0].values += _pairs(values)
    return message


def unpack_report(message: DiagnosticArray) -> Report:
    """Raises ValueError for a message that is not ours."""
    health, values = unpack_health(message), _values(message, _PIPELINE)
    return Report(
        health,
        message.header.frame_id,
        _flag(values.get("use_sim_time", "False")),
        float(values.get("clock_silent_s", 0)),
        values.get("watchdog_loss", ""),
        tuple(values.get("image_topics", "").split()),
        int(values.get("image_publishers", 0)),
        _flag(values.get("opens_camera", "False")),
    )


def pack_order(
    order: Order, fallback: Fallback | None = None, news: BoardNews | None = None
) -> DiagnosticArray:
    values = asdict(order) | ({"news": json.dumps(astuple(news))} if news else {})
    if fallback:
        values["fallback_topic"], values["fallback_percent"] = fallback.topic, fallback.percent
        values["fallback_sources"] = " ".join(fallback.sources)
    return DiagnosticArray(status=[_status(_RUNG, DiagnosticStatus.OK, order.rung, values)])


def unpack_order(message: DiagnosticArray) -> Order:
    """Raises ValueError for a message that is not ours."""
    try:
        return _order(_values(message, _RUNG))
    except KeyError as error:
        raise ValueError(f"it has no {error}") from None


def unpack_fallback(message: DiagnosticArray) -> Fallback:
    """Raises ValueError for a message that is not ours."""
    try:
        values = _values(message, _RUNG)
        if "fallback_topic" not in values:
            return Fallback()
        topic, sources = values["fallback_topic"], tuple(values["fallback_sources"].split())
        for name in (topic, *sources):
            validate_full_topic_name(name)
        if not 0 < (percent := float(values["fallback_percent"])) <= 100:
            raise ValueError(f"its fallback_percent is {percent}")
        return Fallback(topic, percent, sources)
    except KeyError as error:
        raise ValueError(f"it has no {error}") from None
    except InvalidTopicNameException:
        raise ValueError("it names no valid topic") from None


def unpack_news(message: DiagnosticArray) -> BoardNews | None:
    """None if it has none that can be read, as from an older watchdog."""
    try:
        percent, cause, temp_c, watts, reason = json.loads(_values(message, _RUNG)["news"])
        temp_c, watts = (None if n is None or not math.isfinite(n) else n for n in (temp_c, watts))
        known = 0 <= percent <= 100
        return BoardNews(percent, str(cause), temp_c, watts, str(reason)) if known else None
    except (KeyError, TypeError, ValueError):
        return None


def part_status(part: Part) -> DiagnosticStatus:
    """ERROR means that the robot cannot see, so an optional part never has it."""
    level = DiagnosticStatus.OK if part.state in (State.OK, State.PAUSED) else DiagnosticStatus.WARN
    if part.required and part.state in (State.STALE, State.FAILED):
        level = DiagnosticStatus.ERROR
    values = {
        "state": part.state.value,
        "fault": part.fault.value,
        "required": part.required,
        "completed": part.completed,
    }
    if part.kind == MODEL:
        values |= {"precision": part.precision, "variants": " ".join(part.variants)}
        values |= {"file": printable(part.file), "sha256": part.sha256}
    return _status(part.label, level, part.reason, values)


def _status(name: str, level: bytes, text: str, values: Mapping[str, object]) -> DiagnosticStatus:
    return DiagnosticStatus(name=name, level=level, message=printable(text), values=_pairs(values))


def _pairs(values: Mapping[str, object]) -> list[KeyValue]:
    return [KeyValue(key=key, value=str(value)) for key, value in values.items()]


def _values(message: DiagnosticArray, name: str) -> dict[str, str]:
    status = {status.name: status for status in message.status}[name]
    return {pair.key: pair.value for pair in status.values}


def _part(status: DiagnosticStatus) -> Part:
    values = {pair.key: pair.value for pair in status.values}
    kind, _, name = status.name.partition(" ")
    return Part(
        kind,
        name,
        State(values["state"]),
        Fault(values["fault"]),
        status.message,
        _flag(values["required"]),
        int(values["completed"]),
        values.get("precision", ""),
        tuple(values.get("variants", "").split()),
        values.get("file", ""),
        values.get("sha256", ""),
    )


def _order(values: Mapping[str, str]) -> Order:
    rate_hz = float(values["max_rate_hz"])
    if not 0 <= rate_hz < math.inf:
        raise ValueError(f"its max_rate_hz is {rate_hz}")
    return Order(
        values["rung"],
        values["precision"],
        rate_hz,
        int(values["pause_below"]),
        _flag(values["hot"]),
    )


def _flag(text: str) -> bool:
    if text not in ("True", "False"):
        raise ValueError(f"{text!r} is neither True nor False")
    return text == "True"
