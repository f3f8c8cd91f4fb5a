import sys
from pathlib import Path

import pytest

from benchmarks import network, s3
from tests.processes import Job


@pytest.mark.slow
@pytest.mark.parametrize("store", ["directory", "s3"])
def test_four_islands_agree_and_learn_through_each_kind_of_fault(store):
    if store == "s3" and (reason := network.unavailable() or s3.unavailable()):
        pytest.skip(reason)
    command = [sys.executable, "-m", "benchmarks.islands.soak", "--faults", 11, "--store", store]
    with Job(command, cwd=Path(__file__).parents[2]) as job:
        assert job.wait(1200) == 0, job.output
    assert job.output.count("rounds agree") == 2 and "restart of the store" in job.output
