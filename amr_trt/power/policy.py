"""Which rung to stand on: a pure function of the last state and one reading. Rung 0 is the top."""

import math
from dataclasses import dataclass, replace

from amr_trt.power.config import Config

_TREND_S = 10.0  # The trend's filter, slower than the temperature's, as a slope is noisier.
_POWER_SHARE = 0.85  # Of the budget, to step up.
_BATTERY_MARGIN_PERCENT = 5.0
_LESSON, _MAX_CAUTION = 1.5, 3.0  # In hystereses: what a failed step up adds, and the most.
_FORGET_S = 2400.0  # For each hysteresis of caution.
_HEAT, _EMERGENCY, _BUDGET = "heat", "emergency heat", "the power budget"


@dataclass(frozen=True)
class Reading:
    now_s: float
    temp_c: float | None = None
    watts: float | None = None
    battery_percent: float | None = None
    silent_s: float = 0.0  # For how long a sensor has owed an answer.


@dataclass(frozen=True)
class PolicyState:
    rung: int = 0
    reason: str = ""
    hot: bool = False
    overruled: bool = False  # An emergency has taken the ladder from the operator.
    now_s: float | None = None
    temp_c: float | None = None
    trend_c_per_s: float = 0.0
    watts: float | None = None
    moved_s: float = -math.inf
    needed_s: float = -math.inf  # When this rung was last needed.
    rose: bool = False  # The last move was up.
    caution: float = 0.0  # Widens the hysteresis after a step up that did not hold.


def first_state(left_on: int, reading: Reading, config: Config) -> PolicyState:
    """A board that was left on a low rung stays there until it is known to be cool."""
    cool_c = config.rungs[1].above_c - config.hysteresis_c
    if left_on and (reading.silent_s or (reading.temp_c or 0) >= cool_c):
        return PolicyState(min(left_on, len(config.rungs) - 1), hot=True, needed_s=reading.now_s)
    return PolicyState()


def next_state(
    state: PolicyState, reading: Reading, config: Config, pin: int | None = None
) -> PolicyState:
    """Step down when hot; step up only after a cool dwell, so that the robot does not oscillate."""
    state = _filtered(state, reading, config)
    now_s, lowest = reading.now_s, len(config.rungs) - 1
    if emergency := _emergency(reading, config):
        return replace(_moved(state, lowest, emergency, now_s), hot=True, overruled=True)
    if pin is not None and (not state.overruled or state.rung <= pin):
        return replace(_moved(state, pin, "pinned", now_s), overruled=False, rose=False)
    state = replace(state, overruled=pin is not None)

    wanted, reason = _demand(state, reading, config, margin=0)
    if wanted > state.rung and now_s - state.moved_s >= config.down_dwell_s:
        return _moved(state, min(wanted, lowest), reason, now_s)
    held, reason = _demand(state, reading, config, margin=1 + state.caution)
    if held >= state.rung or reading.silent_s:
        return replace(state, needed_s=now_s, reason=reason if held >= state.rung > 0 else "")
    if now_s - state.needed_s >= config.up_dwell_s:
        return _moved(state, state.rung - 1, "recovering" if state.rung > 1 else "", now_s)
    return replace(state, reason="recovering")


def _emergency(reading: Reading, config: Config) -> str:
    """From the raw temperature: no filter may delay this."""
    if reading.temp_c is not None and reading.temp_c >= config.emergency_c:
        return _EMERGENCY
    return "a silent sensor" if reading.silent_s >= config.sensor_timeout_s else ""


def _demand(state: PolicyState, reading: Reading, config: Config, margin: float) -> tuple[int, str]:
    """The lowest rung that anything asks for. `margin` is how many hystereses worse to assume."""
    temp_c = _forecast_c(state, config) + margin * config.hysteresis_c
    heat = sum(temp_c >= rung.above_c for rung in config.rungs[1:])
    battery = power = 0
    if reading.battery_percent is not None:
        level = max(0.0, reading.battery_percent - (_BATTERY_MARGIN_PERCENT if margin else 0))
        low = (n for n, rung in enumerate(config.rungs) if level < rung.battery_below_percent)
        battery = max(low, default=0)
    if config.power_budget_w and state.watts is not None and reading.watts is not None:
        if margin:
            power = state.rung * (state.watts > config.power_budget_w * _POWER_SHARE**margin)
        elif min(state.watts, reading.watts) > config.power_budget_w:  # The filter lags a step.
            power = state.rung + 1
    demands = (heat, _HEAT), (battery, "low battery"), (power, _BUDGET)
    return max(demands, key=lambda demand: demand[0])


def _forecast_c(state: PolicyState, config: Config) -> float:
    """A rise counts, within bounds, and a fall does not."""
    if state.temp_c is None:
        return -math.inf
    rise_c = max(0.0, state.trend_c_per_s) * config.lookahead_s
    return state.temp_c + min(rise_c, config.hysteresis_c)


def _filtered(state: PolicyState, reading: Reading, config: Config) -> PolicyState:
    elapsed_s = 0.0 if state.now_s is None else reading.now_s - state.now_s

    def follow(old: float | None, new: float | None, time_s: float) -> float | None:
        if old is None or new is None:
            return old if new is None else new
        return new + (old - new) * math.exp(-elapsed_s / time_s)

    temp_c, trend = follow(state.temp_c, reading.temp_c, config.filter_s), state.trend_c_per_s
    if temp_c is not None and state.temp_c is not None and elapsed_s:
        trend = follow(trend, (temp_c - state.temp_c) / elapsed_s, _TREND_S) or 0.0
    state = replace(
        state,
        now_s=reading.now_s,
        temp_c=temp_c,
        trend_c_per_s=trend,
        watts=follow(state.watts, reading.watts, config.filter_s),
        caution=max(0.0, state.caution - elapsed_s / _FORGET_S),
    )
    cool_c = config.rungs[1].above_c - (config.hysteresis_c if state.hot else 0)
    unknown = state.hot and reading.silent_s > 0
    return replace(state, hot=unknown or _forecast_c(state, config) >= cool_c)


def _moved(state: PolicyState, rung: int, reason: str, now_s: float) -> PolicyState:
    if rung != state.rung:
        relapsed = state.rose and rung > state.rung and now_s - state.moved_s < _FORGET_S
        relapsed &= reason in (_HEAT, _EMERGENCY, _BUDGET)  # No step up causes the others.
        caution = min(state.caution + _LESSON * relapsed, _MAX_CAUTION)
        state = replace(state, rung=rung, moved_s=now_s, rose=rung < state.rung, caution=caution)
    return replace(state, reason=reason, needed_s=now_s)
