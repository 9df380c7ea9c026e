"""A model's files for other programs, with their model card."""

from pathlib import Path

from stoker.errors import InputError, Say
from stoker.kit.lineage import run_of
from stoker.kit.registry import BUILT_IN, find_recipe, recipes
from stoker.report.card import markdown_table, model_card
from stoker.report.scores import format_table, metrics_table
from stoker.runs.files import write_text
from stoker.runs.model_folder import ModelFolder
from stoker.shipping.graphs import Exported, require_onnx
from stoker.shipping.int8 import quantize

_ABOUT_INT8 = (
    "This export is quantised to int8. Its outputs differ a little from the model's own, and depend a little "
    "on the other rows of a batch. The latency is of the graph alone, for one row on one thread."
)


def export(
    model: ModelFolder,
    form: str | None,
    into: Path,
    name: str,
    pushed: bool,
    say: Say,
    int8: bool = False,
    test: Path | None = None,
) -> None:
    """Without a `form`, only the card. `name` is that of the repository, if the model will be `pushed`.

    With `int8`, the graphs are quantised, and scored on `test` before and after.
    """
    recipe, usage = model.recipe, []
    spec = find_recipe(recipe) if recipe in recipes() else None
    if pushed and spec and spec.check_before_push:
        spec.check_before_push(model)
    if form is not None:
        if spec is None or form not in spec.exports:
            able = ", ".join(name for name in BUILT_IN if form in find_recipe(name).exports)
            kind = f"a {recipe} model" if recipe else "your own model, which only your code can build"
            raise InputError(f"--to {form} takes models of {able}, and this is {kind}.")
        if form == "onnx":
            require_onnx()
        exported = spec.exports[form](model, into)
        program = "onnxruntime" if form == "onnx" else "plain transformers"
        outputs = "the outputs in fp32" if int8 else "the outputs"
        say(checked := f"In {program}, {outputs} are within {exported.difference:.1g} of the model's own.")
        usage += [exported.usage, checked]
        if int8:
            usage += _quantized(exported, test, say)
    if pushed and spec:
        usage.append(f'With Stoker:\n\n```python\nimport stoker\n\nmodel = stoker.load("{name}")\n```')
    elif pushed:
        usage.append("The weights are in `model/model.safetensors`.")
    run = run_of(model.path)
    record, summary = run.read_record(), run.read_summary()
    header: dict[str, object] = {"library_name": "transformers" if form == "hf" else "stoker"}
    header |= {"tags": [tag for tag in ("stoker", recipe, form == "onnx" and form) if tag]}
    header |= {"pipeline_tag": spec.hf_pipeline} if spec and spec.hf_pipeline and form == "hf" else {}
    about = f"A model of Stoker's recipe `{recipe}`: {spec.about}." if spec else "Trained with Stoker."
    finished = summary if summary and summary["status"] == "finished" else None
    write_text(into / "README.md", model_card(name, about, header, "\n\n".join(usage), record, finished))


def _quantized(exported: Exported, test: Path | None, say: Say) -> list[str]:
    """Returns the card's paragraphs."""
    if not exported.quantizable:
        raise InputError("--int8 takes models of decide, tag and distill. Leave it out.")
    paragraphs = [_ABOUT_INT8 + (" The scores are of a file that was named for the export." if test else "")]
    for graph in exported.quantizable:
        rows = metrics_table(graph.graph.name, quantize(graph, test, say))
        say(format_table(rows))
        paragraphs.append(markdown_table(rows))
    return paragraphs
