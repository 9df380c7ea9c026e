"""The student: transformers' ALBERT."""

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


class Student(nn.Module):
    """The ALBERT, and a fixed projection from the teacher's hidden states to the student's targets."""

    axes: Tensor

    def __init__(self, config: Config, vocabulary: Vocabulary, teacher: Teacher) -> None:
        super().__init__()
        roles, layers = {"pad": "pad_token", "bos": "cls_token", "eos": "sep_token"}, config.layers or LAYERS
        special = {name: teacher.special_tokens.get(role) for name, role in roles.items()}
        setup = transformers.AlbertConfig(
            architectures=["AlbertModel"],
            vocab_size=len(vocabulary),
            embedding_size=config.embedding_width,
            hidden_size=config.width,
            num_hidden_layers=layers,
            num_hidden_groups=1 if config.share_layers else layers,
            num_attention_heads=config.heads,
            intermediate_size=config.ffn_width or 4 * config.width,
            hidden_act="gelu",
            max_position_embeddings=config.window,
            **{
                f"{name}_token_id": own and vocabulary.tokenizer.token_to_id(own)
                for name, own in special.items()
            },
        )
        self.albert: Any = transformers.AlbertModel(setup)
        # These two get no gradient. They start as no-ops, so as not to disturb later fine-tuning.
        nn.init.eye_(self.albert.pooler.requires_grad_(False).weight)
        nn.init.zeros_(self.albert.embeddings.token_type_embeddings.requires_grad_(False).weight)
        prepare(self.albert)
        width = teacher.network.config.hidden_size
        self.register_buffer("axes", torch.zeros(width, config.width))

    def forward(self, tokens: Tokens, with_projections: bool = False) -> View:
        if not with_projections:
            return View(None, self.states(tokens))
        attention = self.albert.encoder.albert_layer_groups[-1].albert_layers[0].attention
        modules = attention.query, attention.key, attention.value
        with tapped(modules) as outputs:  # of a shared layer, the last use counts
            states = token_states(self.albert, tokens)
        return View(
            torch.stack([outputs[module][: len(states)] for module in modules], dim=1), states.float()
        )

    def states(self, tokens: Tokens) -> Tensor:
        return token_states(self.albert, tokens).float()

    def targets(self, teacher_states: Tensor) -> Tensor:
        return teacher_states @ self.axes

    @torch.no_grad()
    def aim_at(self, axes: Tensor, teachers: Tensor, own: Tensor) -> None:
        """Project onto the teacher's `axes`, rotated to match the student's embeddings (Procrustes).

        A rotation keeps cosines, so the student needs no head.
        """
        left, _, right = torch.linalg.svd((teachers @ axes).T @ own, full_matrices=False)
        self.axes.copy_(axes @ left @ right)

    @torch.no_grad()
    def load_matching(self, stored: Mapping[str, Tensor], rows: Mapping[int, int]) -> None:
        """Load an earlier student's weights. `rows` maps our token ids to its own, where it has the token."""
        words = self.albert.get_input_embeddings().weight.cpu().clone()
        words[list(rows)] = stored[_WORDS][list(rows.values())]
        self.albert.load_state_dict({**stored, _WORDS: words})
