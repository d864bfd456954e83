"""Room for activations: memory up to a budget, then memory-mapped disk.

The files have no name and only their owner may read them, so the system frees them however the process ends.
They are written by ``write``, not through the map, because a full disk then raises instead of killing the process.
"""

import io
import math
import mmap
import shutil
import tempfile
import weakref
from typing import IO

import torch
from torch import Tensor

from ..errors import ExtendError
from ..graph.digest import raw_bytes
from ..logs import Fallbacks

GIB = 2**30
MEMORY = 4.0  # GiB, the default budget
SEGMENT = GIB // 4  # Kept tensors share files of this many bytes, as a process may have only so many maps.
ALIGNMENT = 64  # bytes
DISK_SHARE = 1 / 2  # Of the disk that is free.
GPU_SHARE = 1 / 4  # Of the GPU's free memory. A hit there costs no transfer, but training needs most of it.
CONVERTED_AT_ONCE = 2**22  # numbers


def sent_to(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy to CUDA does not wait. MPS could read a freed temporary, and the host a copy not yet filled."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class Room:
    """A number of free bytes. What an object takes of them comes back when nothing refers to that object any more."""

    def __init__(self, free: float) -> None:
        self.free = free
        self._taken: dict[int, int] = {}

    def fits(self, size: int) -> bool:
        return size <= self.free

    def take(self, size: int, holder: object) -> None:
        if id(holder) not in self._taken:
            self._taken[id(holder)] = 0
            weakref.finalize(holder, self._give_back, id(holder)).atexit = False
        self._taken[id(holder)] += size
        self.free -= size

    def _give_back(self, key: int) -> None:
        self.free += self._taken.pop(key)


class Store:
    """One budget for all its tensors and columns.

    Args:
        memory: The budget in GiB. A tensor on a GPU counts against it too.

    Attributes:
        spills: Whether ``keep`` may use the disk. Set it to False for a stream that may never come round again.
    """

    def __init__(self, memory: float = MEMORY) -> None:
        self.memory = Room(memory * GIB)
        self.disk = Room(shutil.disk_usage(tempfile.gettempdir()).free * DISK_SHARE)
        self.spills = True
        self._gpu: Room | None = None
        self._segment: _Segment | None = None
        self._disk_failed = False
        self._fallbacks = Fallbacks()

    def column(self) -> "Column":
        return Column(self)

    def keep(self, tensor: Tensor, overhead: int = 0) -> Tensor | None:
        """A copy of the tensor, or None if there is no room. ``overhead`` is the memory that its index takes."""
        kept: Tensor | None
        if self.memory.fits(tensor.nbytes) or not tensor.nbytes:
            kept = self._copy(tensor.detach())
            self.memory.take(tensor.nbytes, kept)
        else:
            kept = self._spill(tensor)
        if kept is not None:
            self.memory.take(overhead, kept)
        return kept

    def _copy(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:
            return tensor.clone()
        if self._gpu is None:
            gpu_bytes_free, _ = torch.cuda.mem_get_info(tensor.device)
            self._gpu = Room(gpu_bytes_free * GPU_SHARE)
        if not self._gpu.fits(tensor.nbytes):
            return tensor.cpu()
        kept = tensor.clone()
        self._gpu.take(tensor.nbytes, kept)
        return kept

    def _spill(self, tensor: Tensor) -> Tensor | None:
        if not self.spills or self._disk_failed:
            return None
        if not self.disk.fits(tensor.nbytes):
            self._report_no_room("has given half of its free space")
            return None
        try:
            if self._segment is None or not self._segment.fits(tensor):
                self._segment = _Segment(max(SEGMENT, tensor.nbytes))
            kept = self._segment.write(tensor)
        except OSError as error:
            self._disk_failed = True
            self._report_no_room(f"cannot take them ({error})")
            return None
        self.disk.take(tensor.nbytes, self._segment.map)
        return kept

    def _report_no_room(self, cause: str) -> None:
        reason = f"the memory budget is used and {tempfile.gettempdir()} {cause}. Raise memory=, or set TMPDIR"
        self._fallbacks.give_up("caching more activations", reason)


class _Segment:
    """A file of fixed size that tensors are written to. It lasts as long as any of them."""

    def __init__(self, size: int) -> None:
        self._file = _temporary_file(self)
        self._file.truncate(size)
        self._end = 0
        self.map = mmap.mmap(self._file.fileno(), 0)

    def fits(self, tensor: Tensor) -> bool:
        return self._end + tensor.nbytes <= len(self.map)

    def write(self, tensor: Tensor) -> Tensor:
        start = self._file.seek(self._end)
        _write(self._file, tensor)
        self._end += math.ceil(tensor.nbytes / ALIGNMENT) * ALIGNMENT
        return _view(self.map, tensor.dtype, tensor.shape, start)


class Column:
    """Rows appended batch by batch, and read as one CPU tensor that a solver can stream.

    It moves to a file when its store's memory is used. Its dtype is one that holds every appended value exactly.
    """

    def __init__(self, store: Store) -> None:
        self.rows = 0
        self._store = store
        self._file: IO[bytes] = io.BytesIO()
        self._dtype = torch.get_default_dtype()
        self._row_shape: tuple[int, ...] = ()

    def append(self, rows: Tensor) -> None:
        if not self.rows:
            self._dtype = rows.dtype
            self._row_shape = tuple(rows.shape[1:])
        if not len(rows):
            return
        if rows.shape[1:] != self._row_shape:
            raise ExtendError(
                f"A batch has rows of shape {tuple(rows.shape[1:])}, and earlier ones had {self._row_shape}. "
                "Give every example features and a target of one shape."
            )
        try:
            if rows.dtype != self._dtype:
                rows = rows.cpu()  # Not every device has float64.
                self._convert(self._dtype_for(rows))
            self._add(rows.to(self._dtype))
        except OSError as error:
            raise ExtendError(
                f"The features outgrew the memory budget, and {tempfile.gettempdir()} cannot take them ({error}). "
                "Free some space, point TMPDIR at a larger disk, or raise memory=."
            ) from error
        self.rows += len(rows)

    def reserve(self, rows: int) -> None:
        """Appends rows of zeros, to be filled in later."""
        self.append(torch.zeros(rows, *self._row_shape, dtype=self._dtype, device="cpu"))

    def tensor(self) -> Tensor:
        """All the rows. Nothing can be appended afterwards."""
        shape = (self.rows, *self._row_shape)
        if not math.prod(shape):
            return torch.empty(shape, dtype=self._dtype, device="cpu")
        if isinstance(self._file, io.BytesIO):
            return _view(self._file.getbuffer(), self._dtype, shape)
        return _view(mmap.mmap(self._file.fileno(), 0), self._dtype, shape)

    def _add(self, values: Tensor) -> None:
        if isinstance(self._file, io.BytesIO) and values.nbytes and not self._store.memory.fits(values.nbytes):
            held = self._file
            self._file = _temporary_file(self)
            if held.tell():
                self._add(torch.frombuffer(held.getbuffer(), dtype=torch.uint8))
        _write(self._file, values)
        room = self._store.memory if isinstance(self._file, io.BytesIO) else self._store.disk
        room.take(values.nbytes, self._file)

    def _dtype_for(self, rows: Tensor) -> torch.dtype:
        """Torch promotes an integer and a float to the float's dtype, which may be too narrow for the integer."""
        for dtype in (torch.promote_types(self._dtype, rows.dtype), torch.float64):
            held = () if dtype == self._dtype else self._pieces()
            if all(_is_exact_in(dtype, values) for values in (rows, *held)):
                return dtype
        raise ExtendError(
            f"A batch holds {rows.dtype} where earlier ones held {self._dtype}, and no dtype has the values of both. "
            "Give every batch one dtype."
        )

    def _convert(self, dtype: torch.dtype) -> None:
        if dtype != self._dtype:
            pieces = self._pieces()
            self._file = io.BytesIO()
            self._dtype = dtype
            for values in pieces:
                self._add(values.to(dtype))

    def _pieces(self) -> tuple[Tensor, ...]:
        return self.tensor().flatten().split(CONVERTED_AT_ONCE)


def _is_exact_in(dtype: torch.dtype, values: Tensor) -> bool:
    return values.is_floating_point() or torch.equal(values.to(dtype).to(values.dtype), values)


def _temporary_file(owner: object) -> IO[bytes]:
    """It is closed when its owner is gone. A map of it stays valid."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


def _write(file: IO[bytes], tensor: Tensor) -> None:
    """One call may write only a part. On a full disk the next one raises."""
    rest = raw_bytes(tensor).data
    while rest:
        rest = rest[file.write(rest) :]


def _view(buffer: mmap.mmap | memoryview, dtype: torch.dtype, shape: tuple[int, ...], offset: int = 0) -> Tensor:
    return torch.frombuffer(buffer, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)
