"""The scan that calibration uses, and its gradient."""

import numpy as np
import pytest
import torch

from lmcast.quantise.calibration.scans import StatelessScan


def reference(is_delta, q, k, v, decays, strengths):
    q, k = (x.repeat_interleave(3, dim=1) for x in (q, k))
    matrices, results = torch.zeros(6, 5, 7), []
    for row in range(len(v)):
        matrices = matrices * decays[row, :, None, None]
        new = v[row] - torch.einsum("hkv,hk->hv", matrices, k[row]) * is_delta
        matrices = matrices + torch.einsum("hk,hv,h->hkv", k[row], new, strengths[row])
        results.append(torch.einsum("hkv,hk->hv", matrices, q[row]))
    return torch.stack(results)


@pytest.mark.parametrize("is_delta", [True, False])
def test_a_scan_and_its_gradients_are_those_of_pytorch(is_delta):
    random, shapes = np.random.default_rng(0), [(2, 5), (2, 5), (6, 7), (6,), (6,), (6, 7)]
    *inputs, gradient = (random.uniform(-0.5, 1, (37, *s)).astype(np.float32) for s in shapes)
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    (expected := reference(is_delta, *tensors)).backward(torch.tensor(gradient))
    op = StatelessScan(is_delta)
    assert np.allclose(op.evaluate(inputs), expected.detach(), atol=1e-4)
    for found, tensor in zip(op.backward(inputs, gradient), tensors, strict=True):
        assert np.allclose(found, tensor.grad, atol=1e-4)
