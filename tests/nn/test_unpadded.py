import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stoker.nn import unpadded
from stoker.nn.packing import Tokens

SIZES = {"vocab_size": 50, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
SIZES |= {"intermediate_size": 32, "max_position_embeddings": 140, "initializer_range": 0.3}
OPTIONS = {
    "modernbert": {"local_attention": 8, "pad_token_id": 0},
    "distilbert": {"hidden_dim": 32},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
}


@pytest.mark.parametrize("lengths", [[1], [32], [5, 130, 1, 64, 7, 7, 33, 129]], ids=str)
@pytest.mark.parametrize("layout", [*unpadded.ENCODERS, "mpnet"])
def test_states_and_gradients_are_those_of_transformers_on_each_row_alone(layout, lengths):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(layout, **SIZES, **OPTIONS.get(layout, {}))
    stock = transformers.AutoModel.from_config(config).double().eval()
    unpadded.prepare(ours := copy.deepcopy(stock))
    rows = [torch.randint(3, 50, (length,)) for length in lengths]
    expected = torch.cat([stock(input_ids=row[None]).last_hidden_state[0] for row in rows])
    found = unpadded.token_states(ours, Tokens.of([row.numpy() for row in rows]))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-6)  # DeBERTa's own scale is in fp32
    direction = torch.randn_like(expected)
    expected.backward(direction)
    found.backward(direction)
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, atol=1e-5, rtol=1e-6)


def test_the_network_can_still_be_called_and_saved_as_usual(tmp_path):
    stock = transformers.BertModel(transformers.BertConfig(**SIZES)).eval()
    unpadded.token_states(ours := copy.deepcopy(stock), Tokens.of([[3, 4]]))
    ours.save_pretrained(tmp_path)
    inputs = {"input_ids": torch.tensor([[3, 4, 0]]), "attention_mask": torch.tensor([[1, 1, 0]])}
    for network in (ours, transformers.AutoModel.from_pretrained(tmp_path)):
        torch.testing.assert_close(network(**inputs).last_hidden_state, stock(**inputs).last_hidden_state)
    assert "stoker" not in (tmp_path / "config.json").read_text()


def test_attention_dropout_is_kept():
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0.5)
    unpadded.prepare(network := transformers.BertModel(config))
    tokens = Tokens.of([[3, 4, 5, 6]])
    assert not torch.equal(*(unpadded.token_states(network, tokens) for _ in range(2)))
    assert torch.equal(*(unpadded.token_states(network.eval(), tokens) for _ in range(2)))


def test_means_are_over_each_rows_own_tokens():
    states = torch.tensor([[1.0], [3.0], [10.0]])
    assert Tokens.of([[7, 7], [7]]).means(states).tolist() == [[2.0], [10.0]]


@pytest.mark.parametrize("layout", unpadded.ENCODERS)
def test_no_tensor_of_a_packed_pass_has_tokens_times_tokens_values(layout):
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            sizes.extend(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            return result

    small = SIZES | OPTIONS.get(layout, {})
    network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(layout, **small))
    with Watching():
        unpadded.token_states(network, Tokens.of([[5] * 10] * 100))
    assert max(sizes) < 1000 * 1000 / 4


@pytest.mark.parametrize("layout", ["bert", "roberta", "modernbert"])
def test_compiled_packed_rows_are_one_graph_for_batches_of_any_shape(layout):
    torch.compiler.reset()
    config = transformers.AutoConfig.for_model(layout, **SIZES, **OPTIONS.get(layout, {}))
    network = transformers.AutoModel.from_config(config).eval()
    graphs = []

    def pooled(tokens):
        return tokens.means(unpadded.token_states(network, tokens))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(pooled, backend=backend, dynamic=True, fullgraph=True)
    for lengths in ([5, 9, 7, 11], [30, 2], [4, 4, 1, 70, 9, 12]):
        tokens = Tokens.of([torch.randint(3, 50, (length,)).numpy() for length in lengths])
        expected = pooled(tokens)
        torch.testing.assert_close(compiled(tokens), expected, atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1
