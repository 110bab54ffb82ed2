import pytest

from support.robot import Robot


@pytest.fixture
def robot():
    with Robot() as robot:
        yield robot
