"""The student's vocabulary: the part of the teacher's that the corpus needs."""

import json
import re
import string
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from stoker.errors import InputError

USUAL_LIMIT = 32_000
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class Vocabulary:
    """A tokenizer that splits as the teacher's does wherever the teacher's tokens were kept."""

    def __init__(self, teacher: Any, counts: NDArray[np.int64], size: int | None) -> None:
        """`counts` is by the teacher's ids. Without a `size`, what the corpus lacks is dropped."""
        setup = json.loads(teacher.to_str())
        self._tokens = {number: token for token, number in teacher.get_vocab().items()}
        self.teacher_ids = np.array(_choose(setup, self._tokens, counts, size), np.int64)
        """The teacher's id for each of the student's."""
        renumbered = {old: new for new, old in enumerate(self.teacher_ids.tolist())}
        self.tokenizer = Tokenizer.from_str(json.dumps(_pruned(setup, renumbered)))
        self._own_ids = np.full(max(self._tokens) + 1, -1, np.int32)
        self._own_ids[self.teacher_ids] = np.arange(len(self.teacher_ids))
        special = [token["id"] for token in setup["added_tokens"]]
        self.ordinary = np.flatnonzero(~np.isin(self.teacher_ids, special))
        """The student's ids but those of its special tokens."""
        model = setup["model"]
        unknown = (
            model.get("unk_id") if model["type"] == "Unigram" else model["vocab"].get(model.get("unk_token"))
        )
        self.unknown = renumbered.get(unknown)

    def __len__(self) -> int:
        return len(self.teacher_ids)

    def translate(self, ids: NDArray[np.int32]) -> list[int]:
        """From the teacher's ids to the student's. A token that was dropped is split into smaller ones."""
        own: list[int] = self._own_ids[ids].tolist()
        if -1 not in own:
            return own
        return [
            part
            for theirs, ours in zip(ids.tolist(), own, strict=True)
            for part in ([ours] if ours >= 0 else self._split(theirs))
        ]

    def _split(self, number: int) -> list[int]:
        return [token.id for token in self.tokenizer.model.tokenize(self._tokens[number])]


def _choose(
    setup: Mapping[str, Any], tokens: Mapping[int, str], counts: NDArray[np.int64], size: int | None
) -> list[int]:
    """The special tokens and an alphabet; then the commonest in the corpus; then the teacher's first."""
    model, ids = setup["model"], {token: number for number, token in tokens.items()}
    used = [number for number in np.argsort(-counts, kind="stable").tolist() if counts[number]]
    kept = {token["id"] for token in setup["added_tokens"] if token["special"]}
    # A tokenizer need not declare these as special.
    kept |= {ids[token] for token in (model.get("unk_token"), "[PAD]", "[CLS]", "[SEP]") if token in ids}
    kept |= {model["unk_id"]} if model.get("unk_id") is not None else set()
    kept |= set(_alphabet(setup, tokens, {letter for number in used for letter in tokens[number]}))
    if size is not None and size < len(kept):
        raise InputError(
            f"--vocabulary {size} is too small: the corpus's characters and the special tokens "
            f"take {len(kept):,}. Raise it."
        )
    parts = defaultdict[int, list[int]](list)
    for left, right in model.get("merges", ()):
        parts[ids[_merged(model, left, right)]] += [ids[left], ids[right]]
    limit = size or USUAL_LIMIT
    for number in used if size is None else [*used, *sorted(tokens)]:
        if len(kept) >= limit:
            break
        # A merged token is of no use without those that it is merged from.
        needed, pending = set(), [number]
        while pending:
            if (next_one := pending.pop()) not in kept and next_one not in needed:
                needed.add(next_one)
                pending += parts.get(next_one, ())
        if len(kept) + len(needed) <= limit:
            kept |= needed
    return sorted(kept)


def _alphabet(setup: Mapping[str, Any], tokens: Mapping[int, str], letters: set[str]) -> Iterator[int]:
    """The tokens that spell any word in the corpus's script or in ASCII; of a byte tokenizer, any text."""
    model, letters = setup["model"], letters | set(string.printable) | {"▁"}
    of_bytes = '"ByteLevel"' in json.dumps(setup["pre_tokenizer"])
    prefix, suffix = (model.get(key) or "" for key in ("continuing_subword_prefix", "end_of_word_suffix"))
    for number, token in tokens.items():
        bare = token.removeprefix(prefix).removesuffix(suffix)
        if (len(bare) == 1 and (of_bytes or bare in letters)) or _BYTE.fullmatch(token):
            yield number


def _merged(model: Mapping[str, Any], left: str, right: str) -> str:
    return left + right.removeprefix(model.get("continuing_subword_prefix") or "")


def _pruned(setup: Mapping[str, Any], renumbered: Mapping[int, int]) -> dict[str, Any]:
    model = dict(setup["model"])
    if model["type"] == "Unigram":
        model["vocab"] = [entry for number, entry in enumerate(model["vocab"]) if number in renumbered]
        model["unk_id"] = renumbered.get(model["unk_id"])
    else:
        model["vocab"] = kept = {
            token: renumbered[n] for token, n in model["vocab"].items() if n in renumbered
        }
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if all(t in kept for t in (*pair, _merged(model, *pair)))
            ]
    added = [t | {"id": renumbered[t["id"]]} for t in setup["added_tokens"] if t["id"] in renumbered]
    processor = _renumbered_processor(setup["post_processor"], renumbered)
    return {**setup, "model": model, "added_tokens": added, "post_processor": processor}


def _renumbered_processor(processor: dict[str, Any] | None, renumbered: Mapping[int, int]) -> Any:
    """The step that adds the special tokens holds their ids."""
    if processor is None:
        return None
    changed = {
        end: [processor[end][0], renumbered[processor[end][1]]] for end in {"cls", "sep"} & {*processor}
    }
    changed_lists: dict[str, Any] = {}
    if "processors" in processor:
        changed_lists["processors"] = [_renumbered_processor(p, renumbered) for p in processor["processors"]]
    if "special_tokens" in processor:
        changed_lists["special_tokens"] = {
            name: token | {"ids": [renumbered[number] for number in token["ids"]]}
            for name, token in processor["special_tokens"].items()
        }
    return processor | changed | changed_lists
