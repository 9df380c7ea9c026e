import torch
from torch import nn

from stoker.nn.inference import weights_fixed


def test_fixed_weights_give_the_same_outputs_and_train_again_afterwards():
    model, x = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 3, bias=False)), torch.randn(2, 5, 8)
    expected = model(x)
    with torch.no_grad():
        with weights_fixed(model):
            torch.testing.assert_close(model(x), expected)
        model[2].weight *= 2
        torch.testing.assert_close(model(x), 2 * expected)
