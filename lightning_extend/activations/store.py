"""Room for activations: memory up to a budget, then memory-mapped disk.

The files have no name and only their owner may read them, so the system frees them however the process ends.
They are written by ``write``, not through the map, because a full disk then raises instead of killing the process.
"""

import io
import mmap
import shutil
import tempfile
from typing import IO

import torch
from torch import Tensor

from ..errors import ExtendError
from ..graph.digest import raw_bytes

GIB = 2**30
MEMORY = 4.0  # GiB, the default budget
SEGMENT = GIB // 4


def _view(buffer: mmap.mmap | memoryview, like: Tensor, shape: tuple[int, ...], offset: int = 0) -> Tensor:
    count = torch.Size(shape).numel()
    return torch.frombuffer(buffer, dtype=like.dtype, count=count, offset=offset).view(shape)


class Store:
    """Keeps tensors while there is room. It takes at most half of the disk that is free."""

    def __init__(self, memory: float = MEMORY) -> None:
        self.memory = memory * GIB
        self.disk = shutil.disk_usage(tempfile.gettempdir()).free / 2
        self.spills = True  # False for a stream that may never come round again
        self._file: IO[bytes] | None = None
        self._map: mmap.mmap
        self._end = 0
        self._video: float | None = None

    def column(self) -> "Column":
        return Column(self.memory / GIB)

    def keep(self, tensor: Tensor) -> Tensor | None:
        """A copy of the tensor, or None if there is no room."""
        size = tensor.nbytes
        if size <= self.memory or size == 0:
            self.memory -= size
            if tensor.is_cuda:  # on the card a hit costs no transfer, but training needs most of it
                self._video = (
                    torch.cuda.mem_get_info(tensor.device)[0] / 4 if self._video is None else self._video
                ) - size
            return tensor.to(tensor.device if (self._video or 0) >= 0 else "cpu", copy=True)
        if size > self.disk or not self.spills:
            return None
        try:
            return self._write(tensor)
        except OSError:
            self.disk = 0
            return None

    def _write(self, tensor: Tensor) -> Tensor:
        if self._file is None or self._end + tensor.nbytes > len(self._map):
            self.close()
            self._file, self._end = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115
            self._file.truncate(max(SEGMENT, tensor.nbytes))
            self._map = mmap.mmap(self._file.fileno(), 0)
        start = self._file.seek(self._end)
        if self._file.write(raw_bytes(tensor).data) != tensor.nbytes:
            raise OSError("short write")
        self._end += -(-tensor.nbytes // 64) * 64
        self.disk -= tensor.nbytes
        return _view(self._map, tensor, tuple(tensor.shape), start)

    def close(self) -> None:
        """Tensors already kept stay valid."""
        if self._file is not None:
            self._file.close()
        self._file = None

    __del__ = close


class Column:
    """Rows appended batch by batch, and read as one CPU tensor that a solver can stream."""

    def __init__(self, memory: float = MEMORY) -> None:
        self.memory, self.rows = memory * GIB, 0
        self._file: IO[bytes] = io.BytesIO()
        self._like = torch.empty(0)

    def append(self, rows: Tensor) -> None:
        self._like = torch.empty((0, *rows.shape[1:]), dtype=rows.dtype)
        self.rows += len(rows)
        try:
            if isinstance(self._file, io.BytesIO) and self._file.tell() + rows.nbytes > self.memory:
                held, self._file = self._file, tempfile.TemporaryFile()  # noqa: SIM115
                self._file.write(held.getbuffer())
            self._file.write(raw_bytes(rows).data)
            self._file.flush()
        except OSError as error:
            raise ExtendError(
                f"The features outgrew the memory budget, and {tempfile.gettempdir()} cannot take them ({error}). "
                "Free some space, point TMPDIR at a larger disk, or raise memory=."
            ) from error

    def reserve(self, rows: int) -> None:
        """Appends rows of zeros, to be filled in later."""
        self.append(self._like.new_zeros(rows, *self._like.shape[1:]))

    def tensor(self) -> Tensor:
        """All the rows. Nothing can be appended afterwards."""
        shape = (self.rows, *self._like.shape[1:])
        if not self._file.tell():
            return self._like.new_empty(shape)
        if isinstance(self._file, io.BytesIO):
            return _view(self._file.getbuffer(), self._like, shape)
        with self._file:
            return _view(mmap.mmap(self._file.fileno(), 0), self._like, shape)
