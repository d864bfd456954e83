"""Images in one folder per class, or listed in a table."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtendError, listing
from . import images
from .files import Encoder, FileData
from .preprocessing import Transform, own_transform, plain_transform
from .rows import Row, refuse
from .sources import Source, has_table_suffix


class ImageFolder(FileData):
    """Reads images, prepares them as the base does, and joins their labels to its classes by name.

    A source is a folder with one subfolder per class, or a table of labels and of paths from the table's folder.
    """

    def __init__(
        self,
        *args: Any,
        path_column: str | int = "path",
        image_size: int | None = None,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        transform: Callable[[Any], Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            path_column: A table's column of image paths.
            image_size: For a base that does not record its preprocessing, the side of its square images.
            mean: With image_size, each channel's mean, of values from 0 to 1. One value makes the images grey.
            std: With image_size, each channel's standard deviation.
            transform: Your own preprocessing, from an RGB Pillow image to a tensor.
        """
        super().__init__(*args, **kwargs)
        self.content_columns = [str(path_column)]
        self.transform = transform
        if image_size is None and mean is None and std is None:
            return
        if transform or not (image_size and mean and std and _are_channel_statistics(mean, std)):
            raise ExtendError(
                "Give image_size, mean and std together, with 1 or 3 channels and no transform. "
                "For plain values from 0 to 1, use mean=[0, 0, 0] and std=[1, 1, 1]."
            )
        self.transform = partial(plain_transform, size=image_size, mean=mean, std=std)

    def encoder(self, model: nn.Module) -> Encoder:
        return partial(_pixels, self.transform or own_transform(model))

    def read(self, source: Source, labelled: bool) -> list[Row]:
        path = source.data
        in_memory = not isinstance(path, Path)
        if in_memory or (path.is_file() and has_table_suffix(path.name)):
            root = Path() if in_memory else path.parent
            rows = super().read(source, labelled)
            return [row._replace(root=root, content=row.content.replace("\\", "/")) for row in rows]
        if not path.is_dir():
            raise ExtendError(f"{str(path)!r} is no folder or table. Give a folder of images, unpacked, or a CSV file.")
        files = list(images.image_files(path))
        if not files:
            raise ExtendError(f"{str(path)!r} holds no images. Fill it, or leave it out.")
        loose = [file.name for file in files if file.parent == path]
        if labelled and loose:
            raise ExtendError(
                f"{listing(loose, 3)} in {str(path)!r} are in no class's subfolder. "
                "Give the folder above the class folders, or move them into one."
            )
        return [_folder_row(path, file) for file in files]

    def check(self, rows: Sequence[Row]) -> None:
        with images.large_images(), ThreadPoolExecutor() as pool:
            refuse([problem for problem in pool.map(images.problem, map(_path, rows)) if problem])


def _are_channel_statistics(mean: list[float], std: list[float]) -> bool:
    return len(mean) in (1, 3) and len(std) == len(mean) and min(std) > 0


def _folder_row(root: Path, file: Path) -> Row:
    inner = file.relative_to(root)
    class_folder = inner.parts[0]
    return Row(
        id=file.as_posix(),
        where=repr(str(root / class_folder)),
        content=inner.as_posix(),
        labels=(class_folder,),
        root=root,
        takes_ids=False,  # Folders named 0, 1, 2 are that data set's own numbers, and would pass for ids of the base.
    )


def _path(row: Row) -> Path:
    return Path(row.root or "", row.content)


def _pixels(transform: Transform, rows: Sequence[Row]) -> dict[str, Tensor]:
    return {"pixel_values": torch.stack([transform(images.read_image(_path(row))) for row in rows])}
