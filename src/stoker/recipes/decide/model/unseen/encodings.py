"""What the model's encoder, and the same encoder before fine-tuning, make of the texts of one call."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.inputs.chunks import in_chunks
from stoker.nn.encoders import PretrainedEncoder
from stoker.nn.inference import prepack_weights
from stoker.nn.packing import Tokens, in_passes
from stoker.recipes.decide.model.network import Decider

TEXTS_AT_ONCE = 128
_MOST_VECTORS, _MOST_TOKENS = 20_000, 50_000


@dataclass(frozen=True)
class Pretrained:
    """The encoder as it was. Fine-tuning favours the choices that it saw, by an amount that none can show."""

    tuned: PretrainedEncoder
    changed: Mapping[str, Tensor]
    """The first values, in fp16, of the tensors that training has changed."""

    @classmethod
    def of(cls, tuned: PretrainedEncoder, original: torch.nn.Module) -> "Pretrained":
        now, first = tuned.state_dict(), original.state_dict()
        return cls(tuned, {name: own.half() for name, own in first.items() if not own.equal(now[name].cpu())})

    @functools.cached_property
    def encoder(self) -> PretrainedEncoder:
        if not self.changed:
            return self.tuned
        network, device = self.tuned.network, next(self.tuned.parameters()).device
        with torch.random.fork_rng(devices=[]):
            encoder = PretrainedEncoder(type(network)(copy.deepcopy(network.config)), self.tuned.tokenizer)
        restored = {name: own.float() for name, own in self.changed.items()}
        encoder.load_state_dict(self.tuned.state_dict() | restored, assign=True)
        prepack_weights(encoder.to(device).eval())
        return encoder


@dataclass(frozen=True)
class Encoded:
    """One text, by the pretrained encoder."""

    ids: Tensor
    states: Tensor
    """[token, width]"""

    @property
    def vector(self) -> Tensor:
        return F.normalize(self.states.mean(dim=0), dim=0)


class Encodings:
    """Remembers recent texts, so that each encoder reads one once however many rows and tasks share it."""

    def __init__(self, model: Decider, pretrained: Pretrained | None = None) -> None:
        self.model, self.pretrained = model, pretrained
        self._vectors, self._encoded = dict[str, np.ndarray](), dict[str, Encoded]()

    def fresh(self) -> "Encodings":
        return Encodings(self.model, self.pretrained)

    @torch.no_grad()
    def vectors(self, texts: Sequence[str]) -> np.ndarray:
        """The model's own embeddings, [text, width]."""
        if len(known := self._vectors) > _MOST_VECTORS:
            known.clear()
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            known.update(zip(new, self.model.encode(new).cpu().numpy(), strict=True))
        return np.stack([known[text] for text in texts])

    def pretrained_vectors(self, texts: Sequence[str]) -> Tensor:
        assert self.pretrained is not None
        if not self.pretrained.changed:
            return torch.from_numpy(self.vectors(texts))
        chunks = map(self.pretrained_tokens, in_chunks(texts, TEXTS_AT_ONCE))
        return torch.stack([encoded.vector for chunk in chunks for encoded in chunk])

    @torch.no_grad()
    def pretrained_tokens(self, texts: Sequence[str]) -> list[Encoded]:
        assert self.pretrained is not None
        encoder, known = self.pretrained.encoder, self._encoded
        new = [text for text in dict.fromkeys(texts) if text not in known]
        if new and sum(len(own.ids) for own in known.values()) > _MOST_TOKENS:
            known.clear()
            new = list(dict.fromkeys(texts))
        ids, cut = encoder.tokenize(new)
        for group in in_passes([len(own) for own in ids]) if new else ():
            tokens = Tokens.of([ids[at] for at in group], next(encoder.parameters()).device)
            for at, states in zip(
                group, encoder.token_states(tokens).cpu().split(tokens.lengths), strict=True
            ):
                known[new[at]] = Encoded(torch.tensor(ids[at]), states)
        if not self.pretrained.changed:  # it is the model's own encoder
            self._vectors.update({text: known[text].vector.numpy() for text in new})
            self.model.texts_cut += cut
        return [known[text] for text in texts]
