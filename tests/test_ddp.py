"""Set DDP_CASES to file names in tests/ddp, separated by spaces, to run only those."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
FILES = os.environ.get("DDP_CASES", "").split() or [p.stem for p in sorted((ROOT / "tests/ddp").glob("[!_]*.py"))]
CASES = [
    f"{name}.{case}"
    for name in FILES
    for case in re.findall(r"^def (case_\w+)", (ROOT / f"tests/ddp/{name}.py").read_text(), re.MULTILINE)
]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launch, "-m", "tests.ddp", tmp_path_factory.mktemp("ddp"), *FILES]
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    return done.stdout, done.stderr


@pytest.mark.parametrize("case", CASES)
def test_two_processes(case, output):
    stdout, stderr = output
    assert stdout.count(f"passed {case}\n") == 2, stderr[-6000:]
