"""A real watchdog on a fake board, and what a robot hears from it."""

import json
import os
import subprocess
import sys
import time

from diagnostic_msgs.msg import DiagnosticArray
from nav2_msgs.msg import SpeedLimit
from std_msgs.msg import Bool
from std_srvs.srv import Trigger

from amr_trt.power.sensors import Jetson
from amr_trt.power.sim.tree import Tree
from support.checkout import ROOT

QUICK = {"filter_s": 0.05, "lookahead_s": 0, "down_dwell_s": 0, "up_dwell_s": 0.1}


class Guard:
    def __init__(self, robot, folder):
        self.robot, self.folder, self.tree = robot, folder, Tree(folder / "board")
        self.meanwhile = lambda: None
        self.limits = robot.heard("speed_limit", SpeedLimit)
        self.beats, self.locks = robot.heard("healthy", Bool), robot.heard("motion_lock", Bool)
        self._statuses = robot.heard("/diagnostics", DiagnosticArray)

    def start(self, *flags, prelude="", **settings):
        config = self.folder / "watchdog.yaml"
        config.write_text(json.dumps({"version": 1, **QUICK, **settings}))
        script = f"import sys; {prelude}\nfrom amr_trt.cli.main import main; sys.exit(main())"
        command = [sys.executable, "-c", script, "watchdog", "--root", self.tree.root]
        command += ["--config", config, *flags, "--ros-args", "-r", f"__ns:={self.robot.namespace}"]
        environment = {**os.environ, "AMR_TRT_CACHE": str(self.folder / "cache")}
        environment["AMR_TRT_STATE"] = str(self.folder / "state")
        with (self.folder / "log").open("w") as log:
            self.process = process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log
            )
        self.robot.callback(lambda: (process.kill(), process.wait()))
        return self

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0 and "Traceback" not in self.log, self.log

    def reset(self):
        """As an operator does. It gives the watchdog's answer."""
        answer = self.robot.call(Trigger, "watchdog/reset", Trigger.Request(), self.meanwhile)
        assert answer.success
        return answer.message

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def setting(self):
        found = Jetson(self.tree.root).read()
        return found.power_mode, (found.gpu_cap_hz or 0) // 10**6

    def until(self, condition):
        def checked():
            assert self.process.poll() is None, self.log
            return condition()

        return self.robot.until(checked, lambda: self.meanwhile(), 0.04)

    def limit_becomes(self, percent, healthy=None):
        """The seconds that it took."""
        started_s = time.monotonic()
        for heard in self.limits, self.beats, self.locks:
            heard.clear()
        self.until(lambda: any(m.percentage and m.speed_limit == percent for m in self.limits))
        took_s = time.monotonic() - started_s
        if healthy is not None:
            self.until(lambda: Bool(data=healthy) in self.beats)
            self.until(lambda: Bool(data=not healthy) in self.locks)
        return took_s

    def says(self, text):
        self._statuses.clear()
        name = f"{self.robot.namespace}/watchdog"

        def found():
            statuses = (status for message in self._statuses for status in message.status)
            return next((s for s in statuses if s.name == name and text in s.message), None)

        return self.until(found)
