import pytest
import torch
from torch import nn

import stoker
from stoker import Mean, Optim, Runtime, Stage, Task
from stoker.nn.byte_encoder import ByteEncoder
from stoker.nn.dropout import dropout
from stoker.nn.packing import Tokens
from stoker.nn.sigma_reparam import SigmaLinear
from stoker.nn.transformer import Block


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    values = torch.ones(999, 1001, requires_grad=True)
    out = dropout(values, rate)
    dropped = (out == 0).flatten().float()
    assert dropped.mean() == pytest.approx(rate, abs=2e-3)
    assert out.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    for lag in (1, 4, 1001):
        assert (dropped[lag:] * dropped[:-lag]).mean() == pytest.approx(rate**2, abs=2e-3)
    out.sum().backward()
    assert torch.equal(values.grad, out)


def test_dropout_follows_torchs_seed():
    first, second = dropout(torch.ones(99), 0.5), dropout(torch.ones(99), 0.5)
    torch.manual_seed(0)
    assert torch.equal(dropout(torch.ones(99), 0.5), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("causal", [False, True])
def test_a_block_agrees_with_torchs_pre_norm_layer(causal):
    block = Block(12, heads=3)
    layer = nn.TransformerEncoderLayer(12, 3, 48, 0.0, "gelu", batch_first=True, norm_first=True)
    layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.query_key_value.parameters()
    layer.self_attn.out_proj, layer.linear1, layer.linear2 = (
        block.attention_out,
        block.feed_in,
        block.feed_out,
    )
    states, real = torch.randn(2, 5, 12), torch.arange(5) < torch.tensor([[5], [3]])
    later = torch.ones(5, 5, dtype=torch.bool).triu(1) if causal else None
    torch.testing.assert_close(block(states, real, causal)[real], layer(states, later, ~real)[real])


def test_sigma_reparam_and_its_gradient_agree_with_the_exact_spectral_norm():
    layer, x = SigmaLinear(7, 5), torch.randn(3, 7)
    layer.gamma.data.fill_(2.5)
    for _ in range(500):
        layer.after_update()
    exact = x @ (layer.weight * layer.gamma / torch.linalg.matrix_norm(layer.weight, 2)).T + layer.bias
    torch.testing.assert_close(layer(x), exact)
    gradients = [
        torch.autograd.grad(y.square().sum(), [layer.weight, layer.gamma]) for y in (layer(x), exact)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_fit_gives_sigma_reparam_one_power_iteration_a_step_in_fp32(tmp_path):
    layer = SigmaLinear(6, 6)
    layer.left.copy_(nn.functional.normalize(torch.randn(6), dim=0))
    expected = (
        torch.linalg.matrix_power(layer.weight.double() @ layer.weight.double().T, 3) @ layer.left.double()
    )
    task = Task(torch.randn(8, 6), lambda model, batch: Mean(model(batch).float().sum(), len(batch)))
    runtime = Runtime("cpu", "bf16", micro_batch=2)
    stoker.fit(layer, [Stage("main", task, 3, 8, Optim(lr=0))], tmp_path, runtime=runtime)
    torch.testing.assert_close(layer.left, (expected / expected.norm()).float())


def test_a_texts_vector_from_bytes_does_not_depend_on_its_neighbours():
    encoder = ByteEncoder(max_tokens=8).eval()
    ids, cut = encoder.tokenize(["", "héllo", "a much longer text than the encoder will read"])
    assert cut == 1
    alone = torch.cat([encoder(Tokens.of([row])) for row in ids])
    torch.testing.assert_close(encoder(Tokens.of(ids)), alone)
