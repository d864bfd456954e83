"""Time and extra memory of fit_softmax on features in a memory-mapped file."""

import resource
import tempfile
import time

import torch

from lightning_extend.solvers.softmax import fit_softmax

from .draws import markdown


def mapped(rows: int, width: int = 512) -> list[str]:
    """One new class beside fixed logits, cross-validated, on random features in a memory-mapped file."""
    torch.manual_seed(0)
    y, direction = (torch.rand(rows) < 0.01).long(), 4 * torch.randn(width) / width**0.5
    with tempfile.NamedTemporaryFile() as file:
        for part in y.split(10_000):
            (torch.randn(len(part), width) + part[:, None] * direction).numpy().tofile(file)
        x = torch.from_file(file.name, size=rows * width).view(rows, width)
        x.sum()  # the file's pages count as resident once read, so read them before measuring
        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        fit_softmax(x, y, fixed_logits=torch.randn(rows, 1), weight=1 / y.bincount())
        seconds, extra = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return [f"{rows:,}", f"{x.nbytes / 2**20:,.0f}", f"{seconds:.1f}", f"{extra / 2**10:,.0f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    markdown(["rows", "file, MiB", "CPU s", "extra peak memory, MiB"], [mapped(100_000), mapped(1_000_000)])
