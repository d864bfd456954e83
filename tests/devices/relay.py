"""Runs tests in a second pytest process and reports them in this one, as the simulated device cannot be uninstalled."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

FOLDER = Path(__file__).parent
CHANNEL = "DEVICE_TESTS_CHANNEL"


class Relay:
    """The end that asks. It starts the other process."""

    def __init__(self, config):
        self.config = config
        self.output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.channel, far_end = multiprocessing.Pipe()
        options = ["--device=simulated", f"--tb={config.option.tbstyle}", "--continue-on-collection-errors"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pytest", str(FOLDER), "-p", "no:cacheprovider", *options],
            cwd=config.rootpath,
            env=os.environ | {CHANNEL: str(far_end.fileno())},
            pass_fds=[far_end.fileno()],
            stdout=self.output,
            stderr=subprocess.STDOUT,
        )
        far_end.close()

    def reports_of(self, item):
        try:
            self.channel.send(item.nodeid)
            answers = self.channel.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            self.output.seek(0)
            reason = f"The simulated device's process ended with status {status}:\n{self.output.read()[-4000:]}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", reason, "call")]
        return [self.config.hook.pytest_report_from_serializable(config=self.config, data=data) for data in answers]

    def close(self):
        self.channel.close()
        self.process.wait()
        self.output.close()


def serve(session):
    """The end that answers, until the other one closes."""
    channel = Connection(int(os.environ.pop(CHANNEL)))
    items = {item.nodeid: item for item in session.items}
    config = session.config
    while True:
        try:
            item = items[channel.recv()]
        except EOFError:
            return
        reports = runtestprotocol(item, log=False)
        channel.send([config.hook.pytest_report_to_serializable(config=config, report=report) for report in reports])
