"""Tiny random encoders in folders, so that tests need no model hub."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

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


def tiny_tokenizer(kind, texts):
    """The tokenizer of BERT (wordpiece), RoBERTa (bpe) or XLM-R (unigram), with pieces from `texts`."""
    special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]  # in RoBERTa's order, which KLUE's BERT tokenizer has too
    options = {"vocab_size": 420, "special_tokens": special, "show_progress": False}
    if kind == "bpe":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.post_processor = processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 0))
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tokenizer.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, **options))
        return tokenizer
    words = sorted({word for text in texts for word in text.split()})
    letters = sorted({*"".join(words), *string.ascii_lowercase})
    if kind == "wordpiece":
        pieces = dict.fromkeys([*special, *letters, *(f"##{letter}" for letter in letters), *words])
        tokenizer = Tokenizer(models.WordPiece({p: n for n, p in enumerate(pieces)}, unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        pieces = [*special, "▁", *letters, *(f"▁{word}" for word in words)]
        tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    return tokenizer


def tiny_teacher(folder, layout, tokenizer, width=48, spare_ids=5):
    """Its weights are large enough for its attention to be uneven."""
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL).save_pretrained(folder)
    sizes = SIZES | {"hidden_size": width, "num_hidden_layers": 3}
    sizes |= {"distilbert": {"hidden_dim": 64}, "electra": {"embedding_size": 12}}.get(layout, {})
    if layout == "modernbert":
        sizes |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
    config = transformers.AutoConfig.for_model(
        layout,
        **sizes,
        vocab_size=tokenizer.get_vocab_size() + spare_ids,
        pad_token_id=1,
        max_position_embeddings=130,
        initializer_range=0.15,
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder
