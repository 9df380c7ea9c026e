"""A small untrained BERT with a vocabulary from the user's own texts, for when nothing can be downloaded."""

import itertools
from collections import Counter
from collections.abc import Iterable

from stoker.nn.encoders import PretrainedEncoder

FRESH = "fresh"
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
_MOST_PIECES = 8000
_WORDS_READ = 1_000_000


def fresh_encoder(texts: Iterable[str], max_tokens: int) -> PretrainedEncoder:
    import transformers
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    normalizer, splitter = normalizers.BertNormalizer(lowercase=False), pre_tokenizers.BertPreTokenizer()
    normalized = (normalizer.normalize_str(text.encode(errors="replace").decode()) for text in texts)
    words = (word for text in normalized for word, _ in splitter.pre_tokenize_str(text))
    pieces = [*_SPECIAL, *_pieces(Counter(itertools.islice(words, _WORDS_READ)))]
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_truncation(max_tokens)
    config = transformers.BertConfig(
        vocab_size=len(pieces),
        hidden_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=256,
        max_position_embeddings=max_tokens,
    )
    return PretrainedEncoder(transformers.BertModel(config, add_pooling_layer=False), tokenizer)


def _pieces(words: Counter[str]) -> list[str]:
    """Every character, then the commonest words, beginnings and endings.

    The library's own trainer breaks ties differently on each start, which a resume cannot have.
    """
    characters = sorted({character for word in words for character in word})
    counts = Counter({word: count for word, count in words.items() if len(word) > 1})
    for word in words:
        counts.update(part for n in (2, 3, 4) if len(word) > n for part in (word[:n], f"##{word[-n:]}"))
    ranked = sorted((-count, piece) for piece, count in counts.items() if count >= 3)
    common = [piece for _, piece in ranked[:_MOST_PIECES]]
    return list(dict.fromkeys([*characters, *(f"##{character}" for character in characters), *common]))
