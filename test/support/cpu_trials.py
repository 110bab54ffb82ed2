"""The tuner's real trials, on the back end that has no plans."""

from amr_trt.optimize.tune.trials import Trials


class OnCpu(Trials):
    def plan(self, pipeline):
        return self.data, "none"
