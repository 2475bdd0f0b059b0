"""What a run has seen. Outcomes go to a file, so that the run's own memory stays flat."""

import itertools
import time
from collections import Counter

COMMITTED, ABSENT, UNKNOWN = "committed", "absent", "unknown"


class Record:
    def __init__(self, outcomes_file):
        self.operations = Counter()
        self.faults = Counter()
        self.migrations = Counter()
        self.losses = Counter()
        self.violations = 0
        self.consumer_crashed = False
        self._file = outcomes_file
        self._numbers = itertools.count(1)
        self._started = time.monotonic()

    def new_number(self):
        return next(self._numbers)

    def transfer(self, number, outcome, story):
        self._file.write(f"{number}\t{outcome}\t{story}\n")

    def violation(self, what):
        self.violations += 1
        if self.violations <= 20:
            print(f"VIOLATION at {time.monotonic() - self._started:.1f} s: {what}", flush=True)

    def expect(self, holds, what):
        if not holds:
            self.violation(what)
