"""`python -m tests.device` runs these tests on the machine's accelerator, or on a simulated one, and reports.

They need a process of their own: the other tests fork, which fails once a backward pass has met a device.
"""

import collections
import sys
from pathlib import Path

import pytest


class Report:
    def __init__(self):
        self.counts = collections.defaultdict(collections.Counter)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.counts[Path(report.location[0]).stem.removeprefix("test_")][report.outcome] += 1

    def pytest_unconfigure(self):
        from tests.device import backend

        print(f"\nDevice: {backend.DESCRIPTION}")
        for subject, counts in self.counts.items():
            print(f"  {subject:<12}", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))


folder = str(Path(__file__).parent)
options = ["-q", "-rs", "--disable-warnings", "-o", "addopts=", "--confcutdir", folder]
sys.exit(pytest.main([folder, *options, *sys.argv[1:]], plugins=[Report()]))
