from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from amr_trt.frames.frame import Image
from amr_trt.pipeline.copying import Copier


@pytest.mark.parametrize("helpers", [0, 3])
def test_exactly_the_rows_asked_for_are_there_on_return(helpers):
    def copy(seed):
        random = np.random.default_rng(seed)
        height, width = [(1, 9), (5, 16384), (1081, 1283), (700, 1500)][seed % 4]
        picture = random.integers(1, 256, (height, width, 3), np.uint8)
        rows = random.random(height) < 0.4 if seed % 3 else None
        target = np.zeros_like(picture)
        copier.copy(Image.from_array(picture), Image.from_array(target), rows)
        return (target == (picture if rows is None else picture * rows[:, None, None])).all()

    with closing(Copier(helpers)) as copier, ThreadPoolExecutor(3) as cameras:
        assert all(cameras.map(copy, range(24)))
