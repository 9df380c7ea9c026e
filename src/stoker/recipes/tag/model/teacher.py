"""A teacher for distillation: another tag model, whose probabilities are the student's soft labels."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.engine.public import Device
from stoker.errors import InputError, listing
from stoker.inputs.cache import Writer, streamed
from stoker.inputs.chunks import in_chunks
from stoker.inputs.names import folded
from stoker.kit.lineage import lineage_of
from stoker.kit.stored import read_setup
from stoker.recipes.tag.data.documents import Document
from stoker.recipes.tag.data.portable.cutting import overlapping
from stoker.recipes.tag.data.portable.decoding import Floats
from stoker.recipes.tag.data.portable.units import Ints
from stoker.recipes.tag.data.prepare import Corpus
from stoker.recipes.tag.data.windows import Encoded
from stoker.recipes.tag.model.network import Tagger, Taught
from stoker.recipes.tag.predict import Setup, load_model, log_probabilities
from stoker.runs.files import checksum
from stoker.runs.model_folder import MANIFEST, open_model


class Teacher:
    def __init__(self, path: Path, device: Device) -> None:
        self._folder, self._device = open_model(path), device
        if self._folder.recipe != "tag":
            raise InputError(f"--teacher {path} is no tag model. To start from an encoder, use --encoder.")
        self.setup = read_setup(self._folder, Setup)
        self.digest = checksum(self._folder.path / MANIFEST)
        self.lineage = lineage_of(self._folder.path)

    def labels_for(self, own: Sequence[str]) -> list[str]:
        """The student's labels: those of its data, `own`, and the teacher's others."""
        theirs = {folded(label): label for label in self.setup.labels}
        if unknown := [label for label in own if folded(label) not in theirs]:
            raise InputError(
                f"The teacher knows {listing(self.setup.labels)} and not {listing(unknown)}, so it would "
                "teach that those spans are none. Train a teacher on this data."
            )
        return sorted((theirs | {folded(label): label for label in own}).values())

    def teach(self, corpus: Corpus, student: Tagger, weight: float) -> tuple[Encoded, Taught]:
        """The student's windows of the labelled and then the unlabelled texts, and their soft labels."""
        windower = student.windower()
        load = functools.cache(lambda: load_model(self._folder)[0])

        def write(writer: Writer) -> dict[str, Any]:
            start, ends = 0, list[int]()
            for split in corpus.training:
                for chunk in in_chunks(split, characters=Document.size):
                    own, texts = windower.encode(chunk)
                    probabilities = self._probabilities(load(), student, chunk, _in_letters(own, texts))
                    tags = probabilities.argmax(axis=1).astype(np.int32) if ends else own.tags
                    dataclasses.replace(own.shifted(start), tags=tags).write(writer)
                    writer.add("probabilities", probabilities)
                    start += sum(len(text) + 1 for text in texts)
                ends.append(writer.length("tags"))
            return {"labelled_words": ends[0]}

        key = [[split.fingerprint for split in corpus.training], windower.digest, self.digest]
        entry = streamed("taught", key, write)
        taught = Taught(entry.arrays["probabilities"], entry.facts["labelled_words"], weight)
        return Encoded.stored(entry.arrays), taught

    def _probabilities(self, model: Tagger, student: Tagger, chunk: list[Document], words: Ints) -> Floats:
        """[student's word, student's tag]"""
        tokenised = next((document for document in chunk if document.ids is not None), None)
        if tokenised and model.encoder.tokenizer.get_vocab() != student.encoder.tokenizer.get_vocab():
            raise InputError(
                f"{tokenised.place}: the teacher and the student read token ids differently. Give texts, "
                "or an --encoder with the teacher's tokenizer."
            )
        data, texts = model.windower().encode(chunk)
        numbers = [student.windower().label_id(label) for label in model.labels]
        columns = [0, *(2 * number + role for number in numbers for role in (1, 2))]
        to_students = np.eye(len(student.tags), dtype=np.float32)[columns]
        theirs = np.exp(log_probabilities(model, data, self._device)) @ to_students
        return aligned(theirs, _in_letters(data, texts), words)


def _in_letters(data: Encoded, texts: Sequence[str]) -> Ints:
    """The words' offsets without the spaces, which a model of characters may have taken out of its texts."""
    codes = np.frombuffer(" ".join(texts).encode("utf-32-le", "replace"), np.uint32)
    return np.append(0, np.cumsum(codes != ord(" ")))[data.words]


def aligned(probabilities: Floats, theirs: Ints, ours: Ints) -> Floats:
    """For each of our words, the probabilities of the first of theirs that it overlaps, or else O."""
    owners = overlapping(ours, theirs)
    found = np.append(probabilities, np.eye(1, probabilities.shape[1], dtype=np.float32), axis=0)[owners]
    later = np.diff(owners, prepend=-1) == 0  # a span that their word begins has begun by then
    found[later, 2::2] += found[later, 1::2]
    found[later, 1::2] = 0
    return found
