"""The teacher: a frozen encoder that runs up to one layer. It is not saved with the student."""

import contextlib
import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker.errors import InputError, listing
from stoker.kit.teaching import TeacherRun
from stoker.nn.compiling import uncompiled
from stoker.nn.encoders import positions_of, read_config, read_pretrained
from stoker.nn.packing import TOKENS_A_PASS, Tokens
from stoker.nn.twins import twin_of
from stoker.nn.unpadded import DECODERS, is_packable, prepare, token_states
from stoker.recipes.distill.config import TEACHER, Config
from stoker.recipes.distill.data.windows import Windower

# For the relation loss: where the layers are, and in each the projections to queries, keys and values.
_BERT = ("encoder.layer", ("attention.self.query", "attention.self.key", "attention.self.value"))
_LAYOUTS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _BERT),
    "distilbert": ("transformer.layer", ("attention.q_lin", "attention.k_lin", "attention.v_lin")),
}
_ADVICE = "Check the name and the connection, or pass --teacher a folder that save_pretrained wrote."


@dataclass(frozen=True)
class View:
    """One layer's activations for a batch. Each is None unless it was asked for."""

    projections: Tensor | None
    """[token, kind, width]: the queries, the keys and the values."""
    states: Tensor | None
    """[token, width]: the layer's output."""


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


def first_layers(network: Any, count: int) -> Any:
    """The network cut to so many layers, over the same weights."""
    if count >= (depth := network.config.num_hidden_layers):
        return network
    twin = twin_of(network)
    twin.config.num_hidden_layers = count  # which suffices where the layers are shared
    for name, module in list(twin.named_modules()):
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            twin.set_submodule(name, module[:count])
            twin.config.num_hidden_groups = count  # for an ALBERT whose layers are not shared
            break
    return twin


class Teacher:
    def __init__(self, network: Any, tokenizer: Any, special_tokens: Mapping[str, str], layer: int) -> None:
        """`special_tokens` is by transformers' names, such as pad_token. `layer` counts from 1."""
        self.network = network.eval().requires_grad_(False)
        if getattr(network, "pooler", None) is not None:
            network.pooler = None
        prepare(network)
        self.tokenizer, self.special_tokens, self.layer = tokenizer, special_tokens, layer

    @uncompiled
    @torch.no_grad()
    def view(self, tokens: Tokens, with_states: bool, with_projections: bool) -> View:
        if not with_projections:
            return View(None, self.states(tokens))
        layers, names = _LAYOUTS[self.network.config.model_type]
        layer, count = operator.attrgetter(layers)(self.network)[self.layer - 1], len(tokens.ids)
        modules = operator.attrgetter(*names)(layer)
        with tapped([*modules, *([layer] if with_states else [])], then_stop=True) as outputs:
            token_states(self.network, tokens)
        projections = torch.stack([outputs[module][:count] for module in modules], dim=1)
        return View(projections, outputs[layer][:count].float() if with_states else None)

    @torch.no_grad()
    def states(self, tokens: Tokens) -> Tensor:
        return token_states(first_layers(self.network, self.layer), tokens).float()

    def lone_vectors(self, ids: NDArray[np.int64], windower: Windower) -> Tensor:
        """[token, width], on the host: the embedding of a text that is just that token."""
        device, rows = self.word_vectors().device, [windower.framed([number]) for number in ids.tolist()]
        size = TOKENS_A_PASS // len(rows[0])
        passes = (Tokens.of(rows[at : at + size], device) for at in range(0, len(rows), size))
        return torch.cat([tokens.means(self.states(tokens)).cpu() for tokens in passes])

    def word_vectors(self) -> Tensor:
        return self.network.get_input_embeddings().weight

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64()
        for parameter in self.network.parameters():
            digest.update(parameter.cpu().contiguous().numpy().data)
        return digest.hexdigest()


def load_teacher(config: Config, run: TeacherRun | None = None) -> Teacher:
    """The encoder of that run, or else of --teacher, whose config is checked before its weights download."""
    name = config.teacher or TEACHER
    if run is None:
        layer = _checked_layer(name, setup := read_config(name, _ADVICE), config)
        found = read_pretrained(name, setup, _ADVICE)
        network, tokenizer = found.network, found.wrapper.backend_tokenizer
        special = {
            role: own for role, own in found.wrapper.special_tokens_map.items() if isinstance(own, str)
        }
    else:
        network, tokenizer = (encoder := run.encoder()).network, encoder.tokenizer
        layer, special = (
            _checked_layer(name, network.config, config),
            _special_tokens(tokenizer, network.config),
        )
    if config.window > (positions := positions_of(network)):
        raise InputError(
            f'The teacher "{name}" reads {positions} tokens at most, and not {config.window}. '
            f"Pass --max-tokens {positions}."
        )
    return Teacher(network, tokenizer, special, layer)


def _special_tokens(tokenizer: Any, setup: Any) -> dict[str, str]:
    """A recipe's model keeps only the bare tokenizer, which does not name their roles."""
    frame, model = tokenizer.encode("").tokens, json.loads(tokenizer.to_str())["model"]
    ids = {"pad_token": setup.pad_token_id, "unk_token": model.get("unk_id")}
    found = {
        "unk_token": model.get("unk_token"),
        **dict(zip(("cls_token", "sep_token"), frame, strict=False)),
    }
    found |= {role: tokenizer.id_to_token(number) for role, number in ids.items() if number is not None}
    return {role: token for role, token in found.items() if token}


def _checked_layer(name: str, setup: Any, config: Config) -> int:
    kind = setup.model_type
    if kind in DECODERS or getattr(setup, "is_decoder", False) or not hasattr(setup, "num_hidden_layers"):
        raise InputError(f'The teacher "{name}" is a {kind} model, and not a text encoder such as BERT.')
    if config.relations and (kind not in _LAYOUTS or not is_packable(setup)):
        kind += " with relative positions" * (kind in _LAYOUTS)
        raise InputError(
            f'The teacher "{name}" has the layout {kind}, whose queries, keys and values the relation loss '
            f"cannot use. Train on the hidden states alone, as by default, or choose one of these: "
            f"{listing(_LAYOUTS, 10)}."
        )
    widths = setup.hidden_size, config.width
    if config.relations and widths[0] % config.relation_heads:
        fitting = [n for n in range(64, 0, -1) if not any(width % n for width in widths)]
        raise InputError(
            f'The teacher "{name}" is {widths[0]} wide, which {config.relation_heads} relation heads do not '
            f"divide. With --width {config.width}, pass as --relation-heads one of {listing(fitting[:4])}."
        )
    layer = config.teacher_layer or setup.num_hidden_layers
    if layer > setup.num_hidden_layers:
        raise InputError(f'--teacher-layer {layer}: "{name}" has the layers 1 to {setup.num_hidden_layers}.')
    return int(layer)
