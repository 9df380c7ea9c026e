import pytest
import torch
import transformers
from torch import nn

from stoker.nn import albert_row
from stoker.nn.inference import drop_prepacked, prepack_weights, prepacked


def test_fixed_weights_give_the_same_outputs_and_train_again_afterwards():
    model, x = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 3, bias=False)), torch.randn(2, 5, 8)
    expected = model(x)
    with torch.no_grad():
        with prepacked(model):
            torch.testing.assert_close(model(x), expected)
        model[2].weight *= 2
        torch.testing.assert_close(model(x), 2 * expected)


def test_weights_fixed_in_bf16_compute_as_autocast_does():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 3)), torch.randn(5, 8)
    exact = model(x)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected, layers = model(x), prepack_weights(model, bf16=True)
        torch.testing.assert_close(model(x), expected, atol=0.01, rtol=0)
    drop_prepacked(layers)
    with torch.no_grad():
        assert torch.equal(model(x), exact)


@pytest.mark.parametrize("groups", [1, 2])
@torch.no_grad()
def test_one_text_through_a_small_albert_gives_the_states_of_transformers(groups):
    sizes = {"hidden_size": 16, "embedding_size": 8, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.AlbertConfig(vocab_size=30, num_hidden_layers=4, num_hidden_groups=groups, **sizes)
    network, ids = transformers.AlbertModel(config).eval(), [2, 17, 9, 29, 3]
    for weight in network.parameters():
        weight.normal_(std=0.5)
    expected = network(torch.tensor([ids])).last_hidden_state[0]
    torch.testing.assert_close(
        albert_row.row_states(network, torch.tensor(ids)), expected, atol=1e-4, rtol=1e-4
    )
