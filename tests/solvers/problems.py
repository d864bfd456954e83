"""A classification problem, its penalised loss, and scikit-learn's solution."""

import torch
from torch.nn import functional as F

from tests.versions import logistic_regression


def problem(n=300, width=12, classes=4, seed=0):
    """Overlapping classes in correlated, off-centre features."""
    fixed = torch.Generator().manual_seed(1)
    centres, mix = torch.randn(classes, width, generator=fixed), torch.randn(width, width, generator=fixed)
    y = torch.arange(n) % classes
    noise = torch.randn(n, width, generator=torch.Generator().manual_seed(seed))
    return (2 * centres[y] / width**0.5 + noise) @ mix / width**0.5 + 2, y


def loss(weight, bias, x, y, l2):
    weight, bias = torch.as_tensor(weight).double(), torch.as_tensor(bias).double()
    return (F.cross_entropy(F.linear(x.double(), weight, bias), y) + l2 / 2 * weight.square().sum()).item()


def reference(x, y, l2, weight=None):
    total = len(x) if weight is None else float(weight.sum())
    model = logistic_regression(l2 * total, solver="newton-cg", tol=1e-10, max_iter=500)
    return model.fit(x.double().numpy(), y.numpy(), None if weight is None else weight.numpy())
