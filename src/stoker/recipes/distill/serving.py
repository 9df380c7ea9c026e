"""A distilled encoder behind `stoker serve`."""

from stoker.kit.spec import Service
from stoker.recipes.distill.predict import Embedder


def service(embedder: Embedder) -> Service:
    return Service(embedder.predict, str | None, batchable=lambda texts: ((), texts))
