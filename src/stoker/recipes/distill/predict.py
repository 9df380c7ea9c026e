"""A distilled encoder in use."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Tokenizer

from stoker.engine.public import Device
from stoker.errors import InputError, Say, StokerError
from stoker.inputs.chunks import in_chunks
from stoker.inputs.tables import cell_text
from stoker.nn.inference import fix_weights
from stoker.nn.packing import Tokens, in_passes
from stoker.nn.unpadded import token_states
from stoker.recipes.distill.config import Evaluating, Predicting
from stoker.recipes.distill.reading import Reader
from stoker.recipes.distill.sources import Source
from stoker.recipes.distill.windows import Ids, Windower
from stoker.recipes.outputs import written
from stoker.recipes.stored import predicting_on, rebuilt
from stoker.runs.model_folder import ModelFolder

_MOST_ROWS_SCORED = 20_000


def batches_of(windows: Sequence[Ids], device: Device) -> Iterator[Tokens]:
    for rows in in_passes([len(window) for window in windows]):
        yield Tokens.of([windows[row] for row in rows], device.where)


class Embedder:
    """What `stoker.load` returns for a `distill` model."""

    def __init__(self, network: Any, windower: Windower, device: Device) -> None:
        self.network, self.windower, self._device = network.to(device.where).eval(), windower, device
        fix_weights(network)

    def predict(self, texts: Iterable[str]) -> list[dict[str, list[float]]]:
        """One {"embedding"} a text."""
        return [{"embedding": vector} for vector in self.embed(texts).tolist()]

    @torch.no_grad()
    def embed(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """[text, width]: the mean of each text's last states, over all its windows."""
        texts = texts if isinstance(texts, str) else list(texts)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise InputError("Pass a list of texts, even of one.")
        vectors = [torch.empty(0, self.network.config.hidden_size)]
        for chunk in in_chunks(map(cell_text, texts), characters=len):
            by_text = self.windower.windows(chunk)
            windows = [window for own in by_text for window in own]
            passes = batches_of(windows, self._device)
            means = torch.cat([tokens.means(token_states(self.network, tokens)).cpu() for tokens in passes])
            owners = torch.repeat_interleave(torch.tensor([len(own) for own in by_text]))
            lengths = torch.tensor([len(window) for window in windows], dtype=torch.float32)
            shares = lengths / torch.bincount(owners, lengths)[owners]
            vectors.append(
                means.new_zeros(len(chunk), means.shape[1]).index_add(0, owners, means * shares[:, None])
            )
        if not (joined := torch.cat(vectors)).isfinite().all():
            raise StokerError(
                "The model gives embeddings that are not finite. Train it again at a lower rate."
            )
        return joined.numpy()


def load(folder: ModelFolder, device: str) -> Embedder:
    setup = transformers.AlbertConfig.from_json_file(folder.path / "config.json")
    network = rebuilt(folder, lambda: transformers.AlbertModel(setup))
    windower = Windower(
        Tokenizer.from_file(str(folder.path / "tokenizer.json")), setup.max_position_embeddings
    )
    return Embedder(network, windower, predicting_on(device))


def predict_file(
    embedder: Embedder, path: Path, out: Path | None, options: Predicting, say: Say
) -> Iterator[str | bytes]:
    """The lines of the output, in the input's order and in bounded memory."""
    reader = Reader(Source(path, field=options.field), options.encoding)
    chunks = in_chunks(map(" ".join, reader.rows()), characters=len)
    vectors = (vector for chunk in chunks for vector in embedder.embed(chunk))
    # NumPy's shortest spelling gives the fp32 values back exactly, in half the characters.
    yield from written(({"embedding": [*map(float, vector.astype(str))]} for vector in vectors), out)
    for note in reader.notes():
        say(note)


def evaluate_file(embedder: Embedder, path: Path, options: Evaluating, say: Say) -> dict[str, Any]:
    """The frozen model's score on a probe, in the shape of a run's summary."""
    from stoker.recipes.distill.probe import read_probe, tf_idf  # scikit-learn takes a second to import

    probe = read_probe(path, options.label, options.encoding, _MOST_ROWS_SCORED, say)
    model = probe.outcomes(embedder.embed(probe.texts))
    baseline = probe.outcomes(tf_idf(probe.texts).transform(probe.texts))
    return {
        "scored_on": {
            "split": str(path),
            "rows": len(probe.answers),
            "unit": "pairs" if probe.paired else "texts",
        },
        "metrics": {probe.metric: probe.score(model)},
        "baselines": {"TF-IDF": {probe.metric: probe.score(baseline)}},
        **probe.compare(model, baseline),
    }
