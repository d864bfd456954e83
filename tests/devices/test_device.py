"""The device behaves as the other tests assume. On a real one, this holds the simulation to the facts."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_extend as lx
from tests import tiny


def test_it_does_not_mix_with_the_host(device):
    there = torch.ones(3, device=device.torch)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with pytest.raises(TypeError):
        there.numpy()
    assert (there * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]


def test_it_has_a_generator_of_its_own(device):
    module, ones = torch.get_device_module(device.torch), torch.ones(99, device=device.torch)
    of_host, of_device = torch.get_rng_state(), module.get_rng_state(device.torch)
    first, second = nn.functional.dropout(ones), nn.functional.dropout(ones)
    module.set_rng_state(of_device, device.torch)
    assert torch.equal(nn.functional.dropout(ones), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), of_host)


def test_only_mps_lacks_float64(device):
    if device.is_like_mps:
        with pytest.raises(TypeError, match="float64"):
            torch.ones(3, device=device.torch).double()
    else:
        assert torch.ones(3, device=device.torch).double().sum() == 3


def test_a_trainer_runs_the_base_there_in_its_precision(device):
    seen, base = set(), tiny.mlp().eval()
    base[0].register_forward_hook(lambda layer, args, output: seen.add((output.device, output.dtype)))
    device.trainer().fit(lx.AddLayer(base, "4", force=True), tiny.loader(*tiny.blobs(32, 3)))
    dtype = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}[device.precision]
    assert (device.torch, dtype) in seen


# What neither computes nor holds a tensor of the device: errors, a description of batches, and readers of files.
WITHOUT_A_DEVICE = {"ExtendError", "LimitError", "OutputMovedError", "ModelIO", "data"}


def test_every_public_name_has_a_scenario():
    sources = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    names = {*lx.__all__, *(f"metrics.{name}" for name in lx.metrics.__all__)} - WITHOUT_A_DEVICE
    assert sorted(name for name in names if not re.search(rf"\blx\.{name}\b", sources)) == []
