"""Feeds samples to the policy, and keeps its state. The node and the simulation both use it."""

from amr_trt.core.errors import UserError, suggest
from amr_trt.core.health import Order
from amr_trt.power.config import Config, Rung
from amr_trt.power.policy import PolicyState, Reading, first_state, next_state
from amr_trt.power.sensors import BoardSample

_LATE_S = 0.5  # A sample older than this comes from a read that hangs.
_RECENT_S = 30.0  # For over-current events, and the battery's last word.


class Governor:
    """`left_on` is the rung of a watchdog that did not restore the board."""

    def __init__(self, config: Config, left_on: int = 0) -> None:
        self._config, self._left_on = config, left_on
        self.state, self.sample, self.battery = PolicyState(), BoardSample(), Battery()
        self.throttled = False
        self._pin: int | None = None
        self._silent: tuple[str, ...] = ()
        self._silent_since_s: float | None = None
        self._over_current_s = -_RECENT_S

    def pin(self, name: str) -> None:
        """An empty name unpins."""
        names = [rung.name for rung in self._config.rungs]
        if name and name not in names:
            raise UserError(f"`pin` is {name!r}, which is no rung. {suggest(name, names)}")
        self._pin = names.index(name) if name else None

    def update(self, sample: BoardSample, sampled_s: float, now_s: float) -> None:
        config, before = self._config, self.sample.over_currents
        if before is not None and (sample.over_currents or 0) > before:
            self._over_current_s = now_s
        self._silent = sample.silent
        if config.power_budget_w and sample.watts is None and self.state.watts is not None:
            self._silent += ("the power rails",)
        if now_s - sampled_s > _LATE_S:
            self._silent = ("all of them",)
        if not self._silent:
            self._silent_since_s = None
        elif self._silent_since_s is None:
            self._silent_since_s = sampled_s - 1e-3  # So that it counts from this very reading.
        temp_c = max(sample.temps_c.values(), default=None)
        silent_s = 0.0 if self._silent_since_s is None else now_s - self._silent_since_s
        reading = Reading(now_s, temp_c, sample.watts, self.battery.percent, silent_s)
        if self.state.now_s is None:
            self.state = first_state(self._left_on, reading, config)
        self.state, self.sample = next_state(self.state, reading, config, self._pin), sample
        self.throttled = bool(silent_s) or (temp_c or 0) >= config.emergency_c

    @property
    def step(self) -> Rung:
        return self._config.rungs[self.state.rung]

    @property
    def order(self) -> Order:
        step = self.step
        return Order(
            step.name, step.precision, step.max_rate_hz, step.pause_below_priority, self.state.hot
        )

    def battery_percent(self, now_s: float) -> float | None:
        """None once its messages have stopped, though the policy then keeps the last level."""
        return self.battery.percent if now_s - self.battery.heard_s <= _RECENT_S else None

    def faults(self, now_s: float) -> list[str]:
        since_s = now_s if self._silent_since_s is None else self._silent_since_s
        if now_s - since_s >= self._config.sensor_timeout_s:
            return [f"Sensors do not answer: {', '.join(self._silent)}."]
        return (
            ["The board is too hot. Check its fan."] if self.throttled and not self._silent else []
        )

    def warnings(self, now_s: float) -> list[str]:
        found = []
        if now_s - self._over_current_s < _RECENT_S:
            found.append("Over-current events are throttling the board.")
        if self.battery.percent is not None and now_s - self.battery.heard_s > _RECENT_S:
            found.append("The battery's level has stopped coming, so its last one holds.")
        if self._config.power_budget_w and self.state.watts is None:
            found.append("`power_budget_w` is unused, as nothing measures power.")
        return found


class Battery:
    """The battery's level, from the fields of BatteryState as drivers really fill them.

    It keeps its last level through silence, so that a dead driver does not mean "full".
    """

    def __init__(self) -> None:
        self.percent: float | None = None
        self.heard_s = 0.0
        self._scale = 100.0

    def hear(
        self, percentage: float, charge_ah: float, capacity_ah: float, present: bool, now_s: float
    ) -> None:
        if 1.5 < percentage <= 100:
            self._scale = 1.0  # The message says 0 to 1, and this driver sends 0 to 100.
        percent = percentage * self._scale
        if not percent > 0 and charge_ah > 0 and capacity_ah > 0:
            percent = 100 * charge_ah / capacity_ah
        # Many drivers never set `present`; with no level either, the message is only defaults.
        if 0 <= percent <= 150 and (present or percent):
            self.percent, self.heard_s = min(percent, 100.0), now_s
