from amr_trt.bench.live import Answers


def test_only_an_answer_that_has_one_frame_is_timed():
    answers = Answers()
    for stamp, sent_ms in ((1, 0), (2, 10), (0, 20), (0, 30)):
        answers.send((stamp, "camera"), sent_ms * 10**6)
    assert answers.latency_ms() is None
    for header in ((2, "camera"), (2, "camera"), (1, "other"), (0, "camera"), (0, "camera")):
        answers.answer(header, 45 * 10**6)
    assert (answers.sent, answers.answered) == (4, 3)
    assert answers.latency_ms() == {"p50": 35, "p99": 35, "max": 35}
