"""The student: transformers' ALBERT, and its initialisation."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from stoker.nn.packing import Tokens
from stoker.nn.unpadded import prepare, token_states
from stoker.recipes.distill.config import LAYERS, Config
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.model.teacher import Teacher, View, tapped

_WORDS = "embeddings.word_embeddings.weight"
# A layer norm follows the embeddings, so their scale only decides how fast they learn.
_EMBEDDING_SIZE = 0.05


class Student(nn.Module):
    """The ALBERT, and a fixed projection from the teacher's hidden states to the student's targets."""

    axes: Tensor

    def __init__(self, config: Config, vocabulary: Vocabulary, teacher: Teacher) -> None:
        super().__init__()
        wrapper, number = teacher.wrapper, vocabulary.tokenizer.token_to_id
        special = {"pad": wrapper.pad_token, "bos": wrapper.cls_token, "eos": wrapper.sep_token}
        setup = transformers.AlbertConfig(
            architectures=["AlbertModel"],
            vocab_size=len(vocabulary),
            embedding_size=config.embedding_width,
            hidden_size=config.width,
            num_hidden_layers=config.layers or LAYERS,
            num_attention_heads=config.heads,
            intermediate_size=config.ffn_width or 4 * config.width,
            hidden_act="gelu",
            max_position_embeddings=config.max_tokens,
            **{f"{name}_token_id": token and number(token) for name, token in special.items()},
        )
        self.albert: Any = transformers.AlbertModel(setup)
        # These two get no gradient. They start as no-ops, so as not to disturb later fine-tuning.
        nn.init.eye_(self.albert.pooler.requires_grad_(False).weight)
        nn.init.zeros_(self.albert.embeddings.token_type_embeddings.requires_grad_(False).weight)
        prepare(self.albert)
        width = teacher.network.config.hidden_size
        self.register_buffer("axes", torch.zeros(width, config.width))

    def forward(self, tokens: Tokens) -> View:
        attention = self.albert.encoder.albert_layer_groups[0].albert_layers[0].attention
        modules = attention.query, attention.key, attention.value
        with tapped(modules) as outputs:  # the layer is shared, and its last use counts
            states = token_states(self.albert, tokens)
        return View(
            torch.stack([outputs[module][: len(states)] for module in modules], dim=1), states.float()
        )

    def targets(self, teacher_states: Tensor) -> Tensor:
        return teacher_states @ self.axes

    @torch.no_grad()
    def start_embeddings(self, teacher: Teacher, vocabulary: Vocabulary) -> None:
        """Initialise the token and position embeddings with a PCA of the teacher's."""
        own = self.albert.embeddings
        words = teacher.word_vectors()[vocabulary.teacher_ids].cpu()
        words = words - words[vocabulary.ordinary].mean(dim=0)
        positions = teacher.position_vectors(own.position_embeddings.num_embeddings).cpu()
        axes = _principal_axes(words)[:, : own.word_embeddings.embedding_dim]
        axes = axes * _EMBEDDING_SIZE / (words @ axes).std()
        own.word_embeddings.weight[:, : axes.shape[1]] = words @ axes
        own.position_embeddings.weight[:, : axes.shape[1]] = (positions - positions.mean(dim=0)) @ axes

    @torch.no_grad()
    def choose_targets(self, teacher_states: Tensor, own_states: Tensor) -> None:
        """Project onto the teacher's principal axes, rotated to match the student's states (Procrustes).

        A rotation keeps cosines, so the student's embeddings compare as the teacher's do, with no head.
        """
        states = teacher_states.cpu()
        axes = _principal_axes(states)[:, : self.axes.shape[1]]
        left, _, right = torch.linalg.svd((states @ axes).T @ own_states.cpu(), full_matrices=False)
        self.axes.copy_(axes @ left @ right)

    @torch.no_grad()
    def load_matching(self, stored: Mapping[str, Tensor], rows: Mapping[int, int]) -> None:
        """Load an earlier student's weights. `rows` maps our token ids to its own, where it has the token."""
        words = self.albert.get_input_embeddings().weight.cpu().clone()
        words[list(rows)] = stored[_WORDS][list(rows.values())]
        self.albert.load_state_dict({**stored, _WORDS: words})


def _principal_axes(rows: Tensor) -> Tensor:
    """[width, axis]: the right singular vectors, the largest first; all, however few the rows."""
    return torch.linalg.eigh(rows.double().T @ rows.double()).eigenvectors.flip(1).float()
