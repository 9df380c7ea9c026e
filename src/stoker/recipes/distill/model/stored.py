"""The files beside the student's weights, with which transformers and sentence-transformers load it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from stoker.recipes.distill.data.windows import Windower
from stoker.runs.files import to_json, write_text

_POOLING = "1_Pooling"


def save_setup(folder: Path, setup: Any, windower: Windower, special_tokens: Mapping[str, str]) -> None:
    """`setup` is the ALBERT's config."""
    setup.to_json_file(folder / "config.json")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(windower.tokenizer.to_str()),
        model_max_length=windower.max_tokens,
        **special_tokens,
    ).save_pretrained(folder)
    write_pooling(folder, setup)


def write_pooling(folder: Path, setup: Any) -> None:
    """Tell sentence-transformers to take the mean of the last hidden states."""
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate([("", "Transformer"), (_POOLING, "Pooling")])
    ]
    pooling = {"word_embedding_dimension": setup.hidden_size, "pooling_mode_mean_tokens": True}
    (folder / _POOLING).mkdir(exist_ok=True)
    write_text(folder / "modules.json", to_json(modules))
    write_text(folder / _POOLING / "config.json", to_json(pooling))
    write_text(
        folder / "sentence_bert_config.json", to_json({"max_seq_length": setup.max_position_embeddings})
    )
