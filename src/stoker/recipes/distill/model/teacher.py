"""The teacher: a frozen encoder that runs up to one layer. It is not saved with the student."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from stoker.errors import InputError, listing
from stoker.nn.compiling import uncompiled
from stoker.nn.encoders import Pretrained, read_config, read_pretrained
from stoker.nn.packing import Tokens
from stoker.nn.unpadded import is_packable, token_states
from stoker.recipes.distill.config import TEACHER, Config

# Where the layers are, and in each the projections to queries, keys and values.
_BERT = ("encoder.layer", ("attention.self.query", "attention.self.key", "attention.self.value"))
_LAYOUTS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _BERT),
    "distilbert": ("transformer.layer", ("attention.q_lin", "attention.k_lin", "attention.v_lin")),
}
_ADVICE = "Check the name and the connection, or pass --teacher a folder that save_pretrained wrote."


@dataclass(frozen=True)
class View:
    """One layer's activations for a batch."""

    projections: Tensor
    """[token, kind, width]: the queries, the keys and the values."""
    states: Tensor | None
    """[token, width]: the layer's output, if that was asked for."""


class _StopForward(Exception):
    """Ends a forward pass early."""


@contextlib.contextmanager
def tapped(modules: Sequence[nn.Module], then_stop: bool = False) -> Iterator[dict[nn.Module, Tensor]]:
    """Capture each module's latest output, [token, width]. With `then_stop`, the last ends the pass."""
    outputs: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, inputs: object, output: Any) -> None:
        outputs[module] = (output[0] if isinstance(output, tuple) else output).squeeze(0)
        if then_stop and len(outputs) == len(modules):
            raise _StopForward

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(keep))
        stack.enter_context(contextlib.suppress(_StopForward))
        yield outputs


class Teacher:
    def __init__(self, pretrained: Pretrained, layer: int) -> None:
        """`layer` counts from 1."""
        self.network = pretrained.network.eval().requires_grad_(False)
        self.network.pooler = None
        self.tokenizer, self.wrapper = pretrained.wrapper.backend_tokenizer, pretrained.wrapper
        layers, projections = _LAYOUTS[self.network.config.model_type]
        self._layer = operator.attrgetter(layers)(self.network)[layer - 1]
        self._projections = operator.attrgetter(*projections)(self._layer)

    @uncompiled
    @torch.no_grad()
    def view(self, tokens: Tokens, with_states: bool) -> View:
        count = len(tokens.ids)
        with tapped([*self._projections, *([self._layer] if with_states else [])], then_stop=True) as outputs:
            token_states(self.network, tokens)
        projections = torch.stack([outputs[module][:count] for module in self._projections], dim=1)
        return View(projections, outputs[self._layer][:count].float() if with_states else None)

    def word_vectors(self) -> Tensor:
        return self.network.get_input_embeddings().weight

    def position_vectors(self, count: int) -> Tensor:
        embeddings = self.network.embeddings
        first = getattr(embeddings, "padding_idx", -1) + 1  # in RoBERTa, positions start after the padding id
        return embeddings.position_embeddings.weight[first : first + count]

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64()
        for parameter in self.network.parameters():
            digest.update(parameter.cpu().contiguous().numpy().data)
        return digest.hexdigest()


def load_teacher(config: Config) -> Teacher:
    """Checks the teacher's config before it downloads the weights."""
    name = config.teacher or TEACHER
    setup = read_config(name, _ADVICE)
    if setup.model_type not in _LAYOUTS or not is_packable(setup):
        kind = setup.model_type + " (a decoder, or with relative positions)" * (setup.model_type in _LAYOUTS)
        raise InputError(
            f'The teacher "{name}" has the layout {kind}, whose queries, keys and values distill cannot '
            f"find. Choose an encoder of one of these: {listing(_LAYOUTS, 10)}."
        )
    widths = setup.hidden_size, config.width
    if widths[0] % config.relation_heads:
        fitting = [n for n in range(64, 0, -1) if not any(width % n for width in widths)]
        raise InputError(
            f'The teacher "{name}" is {widths[0]} wide, which {config.relation_heads} relation heads do not '
            f"divide. With --width {config.width}, pass as --relation-heads one of {listing(fitting[:4])}."
        )
    layer = config.teacher_layer or setup.num_hidden_layers
    if layer > setup.num_hidden_layers:
        raise InputError(f'--teacher-layer {layer}: "{name}" has the layers 1 to {setup.num_hidden_layers}.')
    pretrained = read_pretrained(name, setup, _ADVICE)
    if config.max_tokens > pretrained.positions:
        raise InputError(
            f'The teacher "{name}" reads {pretrained.positions} tokens at most, and not {config.max_tokens}. '
            f"Pass --max-tokens {pretrained.positions}."
        )
    return Teacher(pretrained, layer)
