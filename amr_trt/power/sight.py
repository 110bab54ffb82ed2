"""Whether the robot can see, from what the pipeline last said and how long ago."""

from dataclasses import dataclass

from amr_trt.frames.health import Fault, Health, Part, State
from amr_trt.power.config import Config

_SLOWEST_CLOCK_S = 1.0  # Between two messages on /clock.


@dataclass(frozen=True)
class Report:
    """One message on `health`: the cameras and models, and the process around them."""

    health: Health
    sender: str = ""  # Its node's name, then `#` and what tells one process from another.
    simulated: bool = False  # It follows /clock,
    clock_silent_s: float = 0.0  # on which nothing has come for this long.
    watchdog_loss: str = ""  # Why it misses its watchdog, if it does.
    image_topics: tuple[str, ...] = ()  # Its cameras' topics, in full.
    image_publishers: int = 0  # That it knows of, on all of them.
    opens_camera: bool = False  # A camera of its has a `source`.


@dataclass(frozen=True)
class Sight:
    healthy: bool
    speed_percent: float
    text: str
    alarm: bool = False  # Blind by a fault, and not by a start or a pause.


def judge(report: Report | None, age_s: float, config: Config) -> Sight:
    blind = config.blind_speed_percent
    if report is None:
        return Sight(False, blind, "Waiting for the pipeline.")
    health = report.health
    required = [part for part in health.parts if part.required]
    if age_s > config.pipeline_timeout_s:
        last_words = _named([part for part in required if part.state is State.FAILED])
        text = f"The pipeline is silent: dead, stopped or hung. {last_words}"
        return Sight(False, blind, text.strip(), alarm=True)
    if report.clock_silent_s > _SLOWEST_CLOCK_S + config.pipeline_timeout_s:
        # The pipeline's own timeouts stand still with that clock, so they never notice.
        return Sight(False, blind, "Nothing comes on /clock: the simulator or the bag has stopped.")
    if not health.seeing:
        causes = [p for p in required if not p.working] or [
            p for p in health.parts if not p.working
        ]
        alarm = any(part.state in (State.STALE, State.FAILED) for part in causes)
        return Sight(False, blind, "On standby." if health.standby else _named(causes), alarm)
    if faulty := [part for part in required if part.fault is not Fault.NONE]:
        return Sight(True, config.degraded_speed_percent, _named(faulty))
    return Sight(True, 100.0, "")


def _named(parts: list[Part]) -> str:
    def sentence(part: Part) -> str:
        fault = f" ({part.fault.value})" if part.fault.value else ""
        return f"The {part.label} is {part.state.value}{fault}. {part.reason}".strip()

    return " ".join(map(sentence, parts))
