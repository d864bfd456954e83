"""Noisy 32x32 images of ten classes, each with a mark that the class does not depend on, and two small classifiers."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SIZE = 32


def patterns() -> Tensor:
    """One smooth pattern per class."""
    coarse = torch.randn(10, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    return 0.3 * F.interpolate(coarse, SIZE, mode="bicubic")


def marked(n: int, mark: str, seed: int, noise: float = 0.3) -> tuple[Tensor, Tensor, Tensor]:
    """Images, their classes, and the mark's place in pixels.

    The mark is a line's ``column`` or ``row``, or a 3x3 ``blob``. With ``chosen`` there is a bright and a dark line,
    and the class says whose column is wanted.
    """
    generator = torch.Generator().manual_seed(seed)
    classes = torch.randint(10, (n,), generator=generator)
    place = torch.randint(2, SIZE - 2, (n, 2), generator=generator)
    if mark == "chosen":  # on one column the two lines would cancel
        place[:, 1] = 2 + (place[:, 0] - 2 + torch.randint(1, SIZE - 4, (n,), generator=generator)) % (SIZE - 4)
    across, down = (torch.arange(SIZE) - place[..., None]).abs().unbind(1)
    across, down = across[:, None, None, :], down[:, None, :, None]
    shape, target = {
        "column": (across == 0, place[:, :1]),
        "row": (down == 0, place[:, 1:]),
        "blob": (2 * ((across <= 1) & (down <= 1)), place),
        "chosen": ((across == 0).int() - (down == 0).int().mT, place.gather(1, classes[:, None] % 2)),
    }[mark]
    images = patterns()[classes] + shape + noise * torch.randn(n, 1, SIZE, SIZE, generator=generator)
    return images, classes, target.float()


def plain_cnn() -> nn.Sequential:
    """Two convolutions at full resolution, then pooling."""
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


def strided_cnn() -> nn.Sequential:
    """Halves the resolution at once, and flattens its last map instead of averaging it."""

    def stage(a: int, b: int) -> nn.Sequential:
        return nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU(inplace=True))

    head = (nn.Flatten(), nn.Linear(32 * 4 * 4, 64), nn.ReLU(), nn.Linear(64, 10))
    return nn.Sequential(stage(1, 16), stage(16, 32), stage(32, 32), *head)


def classifier(network: nn.Module, images: Tensor, classes: Tensor, steps: int = 600) -> nn.Module:
    """The network, trained on the classes alone."""
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for rows in torch.randint(len(images), (steps, 32)):
        F.cross_entropy(network(images[rows]), classes[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return network.eval()
