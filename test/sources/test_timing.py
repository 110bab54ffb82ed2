import pytest

from amr_trt.sources.timing import Lag, Pacer


def test_the_pacer_keeps_its_schedule_but_never_rushes():
    pacer = Pacer()
    waits = [pacer.wait_s(now_s, 1.0) for now_s in (10, 10.25, 11.5, 20, 20.25)]
    assert waits == [0, 0.75, 0.5, 0, 0.75]


def last_lag(position_at, seconds):
    lag = Lag()
    return [lag.behind_s(500 + now_s, position_at(now_s)) for now_s in range(seconds)][-1]


def test_a_slow_reader_falls_behind():
    assert last_lag(lambda now_s: 0.9 * now_s, 11) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("position_at", [lambda s: 0.9995 * s, lambda s: 0, lambda s: s % 5000])
def test_drift_and_odd_clocks_are_not_lag(position_at):
    assert last_lag(position_at, 10000) == pytest.approx(0, abs=1e-6)
