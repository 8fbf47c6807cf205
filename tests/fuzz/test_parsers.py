"""On any input, each parser gives a result or its own clear error, in bounded memory and time."""

import json
import subprocess
import sys

import pytest
from fuzz import fuzzer

NUM_INPUTS = 3000


@pytest.mark.slow
@pytest.mark.parametrize("target", fuzzer.TARGETS)
def test_no_input_crashes_a_parser(target):
    command = [sys.executable, fuzzer.__file__, target, str(NUM_INPUTS), "0"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    outcomes = json.loads(run.stdout)
    assert outcomes["crashed"] == 0, run.stderr
    # Otherwise the inputs would reach only the parser's first check, or none of them.
    assert min(outcomes["accepted"], outcomes["refused"]) > NUM_INPUTS / 20, outcomes
