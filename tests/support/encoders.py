"""Tiny random encoders in folders, so that tests need no model hub."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation


def _save(folder, tokenizer, config, dtype=torch.float32):
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL).save_pretrained(folder)
    config.vocab_size = tokenizer.get_vocab_size()
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def tiny_bert(folder, words=(), dtype=torch.float32):
    pieces = [*_SPECIAL.values(), *_CHARACTERS, *(f"##{c}" for c in _CHARACTERS), *words]
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    return _save(folder, tokenizer, transformers.BertConfig(**SIZES, max_position_embeddings=66), dtype)


def tiny_deberta(folder, words=()):
    """Its tokenizer is SentencePiece's kind: offsets take in the leading space, and may overlap."""
    pieces = [*_SPECIAL.values(), "▁", *_CHARACTERS, *string.ascii_uppercase, *(f"▁{word}" for word in words)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in dict.fromkeys(pieces)], unk_id=1))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    config = transformers.DebertaV2Config(
        **SIZES, relative_attention=True, position_biased_input=False, pos_att_type=["p2c", "c2p"]
    )
    return _save(folder, tokenizer, config)
