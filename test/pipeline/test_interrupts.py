"""Ctrl-C raises in the main thread, which in a replay or a benchmark also starts the frames."""

import sys
import threading
from contextlib import suppress
from itertools import count

from support.fleet import GREY
from support.models import tiny_yolox
from support.pipelines import Recording, config, eventually, frame


def interrupted_offer(settings, point, outcome):
    """Python runs a signal's handler as a function starts, or as a call into C returns."""
    points = count()

    def interrupt(where, event, _):
        scheduling = where.f_globals["__name__"] in ("threading", "amr_trt.pipeline.scheduler")
        if scheduling and event in ("call", "c_return") and next(points) == point:
            outcome.append(f"{event} in {where.f_code.co_name}, line {where.f_lineno}")
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt), Recording(settings) as pipeline:
        eventually(lambda: pipeline.lanes[""].wake._waiters)
        try:
            sys.setprofile(interrupt)
            pipeline.scheduler.offer("", frame(GREY))
        finally:
            sys.setprofile(None)


def test_a_pipeline_closes_wherever_an_offer_is_interrupted(tmp_path):
    settings = config(tiny_yolox(tmp_path))
    for point in count():
        outcome = []
        arguments = settings, point, outcome
        (main := threading.Thread(target=interrupted_offer, args=arguments, daemon=True)).start()
        main.join(30)
        assert not main.is_alive(), f"it hangs after a {outcome[0]}"
        if not outcome:
            break
    assert point > 10
