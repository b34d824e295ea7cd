"""Running the command line, in this process or as a user does, and comparing runs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from click.testing import CliRunner
from numpy.testing import assert_array_equal

from sddenet.cli.main import main

TESTS = Path(__file__).parent
MODELS = TESTS / "data" / "models.py"
SDDENET = [sys.executable, "-m", "sddenet.cli.main"]
TRACKING = ["--problem", f"{MODELS}:Tracking", "--device", "cpu"]
QUICK = {"test_paths": 256, "device": "cpu"}


def invoke(*arguments):
    """An error that would show as a traceback is raised."""
    return CliRunner().invoke(main, [str(word) for word in arguments], catch_exceptions=False)


def strict_json(text):
    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def report(*arguments):
    done = invoke(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return strict_json(done.stdout)


def start(*command, env=None, **options):
    path = os.pathsep.join([str(TESTS.parent), str(TESTS)])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen(map(str, command), env=os.environ | {"PYTHONPATH": path} | (env or {}), **options)


def finish(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run(*command, **options):
    return finish(start(*command, **options))


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None or condition(), process.communicate()
        time.sleep(0.005)


def assert_same_run(result, expected):
    assert_array_equal(result.policy.flat_weights(), expected.policy.flat_weights())
    for name in "iteration", "objective", "penalty":
        assert_array_equal(result.curve[name], expected.curve[name])
    for name in "finished", "test", "half_step", "skipped", "levelled_off", "notes":
        assert getattr(result, name) == getattr(expected, name), name
