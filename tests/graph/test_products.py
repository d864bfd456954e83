import pytest
import torch

from lightning_extend.graph import products


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch was built without oneDNN.")
@pytest.mark.parametrize("operator", [None, torch.ops.aten.relu], ids=["missing", "changed"])
def test_products_fall_back_once_if_onednn_cannot_do_them(operator, monkeypatch, caplog):
    monkeypatch.setattr(products, "_onednn_works", True)
    if operator is None:
        monkeypatch.setattr(torch.ops, "mkldnn", torch.ops.no_such_library)
    else:
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator)
    a, b, bias = torch.randn(200, 200), torch.randn(200, 200), torch.randn(200)
    for _ in range(2):
        torch.testing.assert_close(products.inner(a, b, bias), a @ b.T + bias, atol=1e-4, rtol=0)
    assert len(caplog.messages) == 1 and "oneDNN" in caplog.text
