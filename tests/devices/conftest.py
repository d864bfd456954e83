"""The ``device`` fixture. ``--device`` chooses it; without that option this folder runs on the simulated one."""

import os

import pytest
import torch
from lightning.fabric.utilities import apply_func
from torch.utils import backend_registration

from . import limits, relay
from .device import Device

pytest.register_assert_rewrite("tests.devices.scenarios")

# cuBLAS reads this once, and deterministic=True needs it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

RELAY = pytest.StashKey[relay.Relay]()
CAN_SIMULATE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


def with_autocast(name, *precisions):
    return [Device(name), *(Device(name, precision) for precision in precisions)]


CHOICES = {
    "simulated": [*with_autocast("like-cuda", "bf16-mixed"), Device("like-mps")],
    "like-cuda": with_autocast("like-cuda", "bf16-mixed", "16-mixed"),
    "like-mps": [Device("like-mps")],
    "cuda": with_autocast("cuda", "bf16-mixed", "16-mixed"),
    "mps": with_autocast("mps", "bf16-mixed"),
}


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    """It comes first wherever pytest starts, so that a test has one name in both processes."""
    if "device" in metafunc.fixturenames:
        choice = metafunc.config.getoption("--device") or "simulated"
        metafunc.parametrize("device", CHOICES[choice], ids=str, indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    chosen = request.param
    if not chosen.is_real and not CAN_SIMULATE:
        pytest.skip(f"torch {torch.__version__} has no Python backend to simulate a device with")
    if chosen.name == "like-mps":
        monkeypatch.setattr(limits, "like_mps", True)
        # Lightning avoids non_blocking towards MPS by that name.
        monkeypatch.setattr(apply_func, "_BLOCKING_DEVICE_TYPES", ("cpu", limits.NAME))
    torch.get_device_module(chosen.torch).manual_seed(0)
    yield chosen
    torch.use_deterministic_algorithms(False)  # Trainer(deterministic=True) leaves it on.


def pytest_collection_finish(session):
    """Autograd counts the devices at its first backward pass, so the simulated one must be there by then."""
    choice = session.config.getoption("--device")
    if choice and not CHOICES[choice][0].is_real and CAN_SIMULATE:
        from . import simulated  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    config = item.config
    if config.getoption("--device") or not CAN_SIMULATE or relay.FOLDER not in item.path.parents:
        return None
    if RELAY not in config.stash:
        config.stash[RELAY] = relay.Relay(config)
        config.add_cleanup(config.stash[RELAY].close)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in config.stash[RELAY].reports_of(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if relay.CHANNEL not in os.environ:
        return None
    relay.serve(session)
    return True
