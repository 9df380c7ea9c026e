"""A distilled encoder in use."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Tokenizer

from stoker.engine.public import Device
from stoker.errors import InputError, Say, StokerError, warn
from stoker.inputs.chunks import in_chunks
from stoker.inputs.tables import cell_text
from stoker.kit.lineage import Lineage, lineage_of
from stoker.kit.outputs import Line, written
from stoker.kit.stored import predicting_on, rebuilt
from stoker.kit.summary import ScoredOn, Summary
from stoker.nn.encoders import read_config
from stoker.nn.inference import prepack_weights
from stoker.nn.packing import Tokens, in_passes
from stoker.nn.unpadded import token_states
from stoker.recipes.distill.config import Evaluating, Predicting
from stoker.recipes.distill.data.reading import NO_TEXT, Reader, require_fields
from stoker.recipes.distill.data.sources import Source
from stoker.recipes.distill.data.windows import Ids, Windower
from stoker.runs.model_folder import ModelFolder

MOST_ROWS_SCORED = 20_000


def batches_of(windows: Sequence[Ids], device: Device) -> Iterator[Tokens]:
    for rows in in_passes([len(window) for window in windows]):
        yield Tokens.of([windows[row] for row in rows], device.where)


class Embedder:
    """What `stoker.load` returns for a `distill` model."""

    def __init__(self, network: Any, windower: Windower, device: Device, folder: Path | None = None) -> None:
        self.folder = folder
        self.network, self.windower, self._device = network.to(device.where).eval(), windower, device
        prepack_weights(network)

    def predict(self, texts: Iterable[str]) -> list[dict[str, list[float]]]:
        """One {"embedding"} a text."""
        return [{"embedding": vector} for vector in self.embed(texts).tolist()]

    def embed(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """[text, width]: the mean of each text's last states, over all its windows. None counts as ""."""
        whole = isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns")
        texts = [] if whole else list(texts)
        if whole or any(isinstance(text, Mapping | list | tuple) for text in texts):
            raise InputError("Pass a list of texts, even of one, or one column of a data frame.")
        cells = list(map(cell_text, texts))
        if empty := cells.count(""):
            warn(f"{empty:,} {NO_TEXT}")
        return self.vectors(cells)

    @torch.no_grad()
    def vectors(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """As `embed`, of texts that a reader gave."""
        vectors = [torch.empty(0, self.network.config.hidden_size)]
        for chunk in in_chunks(texts, characters=len):
            by_text = self.windower.windows(chunk)
            windows = [window for own in by_text for window in own]
            passes = batches_of(windows, self._device)
            means = torch.cat([tokens.means(token_states(self.network, tokens)).cpu() for tokens in passes])
            owners = torch.repeat_interleave(torch.tensor([len(own) for own in by_text]))
            lengths = torch.tensor([len(window) for window in windows], dtype=torch.float32)
            weights = lengths / torch.bincount(owners, lengths)[owners]
            vectors.append(
                means.new_zeros(len(chunk), means.shape[1]).index_add(0, owners, means * weights[:, None])
            )
        if not (joined := torch.cat(vectors)).isfinite().all():
            raise StokerError("The model gives NaN or infinite embeddings. Train it again with a lower --lr.")
        return joined.numpy()


def load(folder: ModelFolder, device: str) -> Embedder:
    setup = read_config(str(folder.path), "Copy the model folder again.")
    network = rebuilt(folder, lambda: transformers.AlbertModel(setup))
    windower = Windower(
        Tokenizer.from_file(str(folder.path / "tokenizer.json")), setup.max_position_embeddings
    )
    return Embedder(network, windower, predicting_on(device), folder.path)


def predict_file(
    embedder: Embedder, path: Path, out: Path | None, options: Predicting, say: Say
) -> Iterator[str | bytes]:
    """A line for each row of the input, in its order and in bounded memory."""
    reader = Reader(Source(path, field=options.field, sheet=options.sheet), options.encoding, keep_blank=True)

    def lines() -> Iterator[Line]:
        for chunk in in_chunks(_numbered(reader, path), characters=lambda row: len(row[1])):
            origins, texts = zip(*chunk, strict=True)
            for origin, vector in zip(origins, embedder.vectors(texts), strict=True):
                # NumPy's shortest spelling gives the fp32 values back exactly, in half the characters.
                yield origin | {"embedding": [*map(float, vector.astype(str))]}
        require_fields(options.field, reader.found, str(path))

    yield from written(lines(), out)
    for note in reader.notes():
        say(note)


def _numbered(reader: Reader, path: Path) -> Iterator[tuple[Line, str]]:
    """Each row's text, with its number in its file, and that file's name if it is in a folder or archive."""
    for file, rows in itertools.groupby(reader.rows(), lambda _: reader.file):
        within = {"file": file} if file != str(path) and str(path) != "-" else {}
        for number, texts in enumerate(rows, 1):
            yield {"row": number} | within, " ".join(texts)


def evaluate_file(embedder: Embedder, path: Path, options: Evaluating, say: Say) -> Summary:
    """The frozen model's score on a probe, in the shape of a run's summary."""
    from stoker.recipes.distill.data.splits import has_record, rows_trained_on
    from stoker.recipes.distill.evaluation.probe import read_probe, tf_idf  # scikit-learn is slow to import

    assert embedder.folder is not None
    lineage = Lineage() if options.all_rows else lineage_of(embedder.folder)
    if not has_record(lineage):
        say(f"The model has no full record of its training texts. The score holds if none of {path} is one.")
    seen = functools.partial(rows_trained_on, lineage)
    probe = read_probe(path, options, MOST_ROWS_SCORED, say, seen, "Pass --all-rows to score them too.")
    model = probe.outcomes(embedder.vectors(probe.texts))
    baseline = probe.outcomes(tf_idf(probe.texts).transform(probe.texts))
    intervals, verdict = probe.compare(model, {"TF-IDF": baseline})
    return Summary(
        {probe.metric: probe.score(model)},
        ScoredOn(str(path), len(probe.answers), "pairs" if probe.paired else "texts"),
        baselines={"TF-IDF": {probe.metric: probe.score(baseline)}},
        verdict=verdict,
        intervals=intervals,
    )
