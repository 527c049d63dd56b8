"""A class for each suite, as asv expects. It skips a combination whose setup raises NotImplementedError."""

import contextlib

from .clocks import CLOCKS
from .suites import SUITES


class _Suite:
    param_names, timeout = ("device", "case", "contestant"), 1200

    def __init__(self) -> None:
        self.suite = SUITES[type(self).__name__]
        self.cases, self.unit = {case.name: case for case in self.suite.cases}, self.suite.unit
        self.contexts = contextlib.ExitStack()
        self.params = [list(self.suite.devices), list(self.cases), list(self.suite.contestants)]

    def setup(self, device: str, case: str, contestant: str) -> None:
        self.clock = CLOCKS[device]()
        if not self.suite.costs:
            self.call = self.suite.warm_call(self.cases[case], device, contestant)
        self.contexts.enter_context(self.suite.context(contestant))

    def teardown(self, device: str, case: str, contestant: str) -> None:
        self.contexts.close()


class _Timed(_Suite):
    def time_call(self, device: str, case: str, contestant: str) -> None:
        self.call()
        self.clock.wait()


class _Tracked(_Suite):
    def track_cost(self, device: str, case: str, cost: str) -> float:
        assert self.suite.costs
        return self.suite.costs(self.cases[case], device)[cost]


globals().update({name: type(name, (_Tracked if suite.costs else _Timed,), {}) for name, suite in SUITES.items()})
