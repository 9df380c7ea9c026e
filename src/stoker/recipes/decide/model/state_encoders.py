"""The encoders of states that are not text: records, grids, and whatever the user's own code reads."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.errors import InputError
from stoker.inputs.cache import key_of
from stoker.inputs.literals import structured
from stoker.nn.dropout import Dropout
from stoker.recipes.decide.data.schema import Grid, Schema
from stoker.recipes.decide.model import plugins

_RECORD_WIDTH = 128
_GRID_CHANNELS = 48
_GRID_BLOCKS = 3
_LONGEST_GRID_SIDE = 6


class KeyedTable(nn.Embedding):
    """An embedding table with a key for each row, so that --init can copy rows by key."""

    keys: Tensor

    def __init__(self, keys: Iterable[int], width: int, std: float) -> None:
        listed = torch.tensor(list(keys), dtype=torch.int64)
        super().__init__(len(listed), width)
        self.register_buffer("keys", listed)
        nn.init.normal_(self.weight, std=std)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # The keys of format 1 can be turned back into short cells, so they are not carried on.
        if getattr(state_dict.get(name := f"{prefix}keys"), "shape", None) == self.keys.shape:
            state_dict[name] = self.keys.clone()
        super()._load_from_state_dict(state_dict, prefix, *rest)


def category_key(column: str, value: str) -> int:
    return key_of(f"{column}\0={value}".casefold())


class RecordEncoder(nn.Module):
    """Piecewise-linear features of each number (Gorishniy et al. 2022) and a vector for each category."""

    ramps: Tensor

    def __init__(self, schema: Schema, width: int) -> None:
        super().__init__()
        ramps = [
            (column, bin_) for column, knots in enumerate(schema.knots) for bin_ in range(len(knots) - 1)
        ]
        self.register_buffer("ramps", torch.tensor(ramps, dtype=torch.int64).reshape(-1, 2), persistent=False)
        names = [f"{schema.numeric[column]}\0{bin_}" for column, bin_ in ramps]
        names += [f"{column}\0gap" for column in schema.numeric]
        keys = [key_of(name.casefold()) for name in names]
        for column, hashes in zip(schema.categorical, schema.category_hashes, strict=True):
            keys += [key_of(f"{column}\0rare".casefold()), *(category_key(column, name) for name in hashes)]
        self._dense = len(ramps) + len(schema.numeric)
        self.features = KeyedTable(keys, _RECORD_WIDTH, std=0.02)
        self.layers = nn.Sequential(
            nn.GELU(),
            Dropout(0.2),
            nn.Linear(_RECORD_WIDTH, _RECORD_WIDTH),
            nn.GELU(),
            Dropout(0.2),
            nn.Linear(_RECORD_WIDTH, width),
        )

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        column, bin_ = self.ramps.unbind(dim=1)
        # Centred, so that a missing value, which is 0 here, sits in the middle of every ramp.
        ramps = ((numbers[:, column] - bin_).clamp(0, 1) - 0.5).nan_to_num(0.0)  # [row, ramp]
        dense = torch.cat([ramps, numbers.isnan().float()], dim=1) @ self.features.weight[: self._dense]
        vectors: Tensor = self.layers(dense + self.features(categories + self._dense).sum(dim=1))
        return vectors


class GridEncoder(nn.Module):
    """Residual convolutions, after strided ones have halved a large grid."""

    def __init__(self, grid: Grid, width: int) -> None:
        super().__init__()
        self._grid, channels, sides = grid, _GRID_CHANNELS, (grid.height, grid.width)
        layers: list[nn.Module] = [nn.Conv2d(len(grid.symbols) or 1, channels, 3, padding=1)]
        while max(sides) > _LONGEST_GRID_SIDE:
            layers += [nn.GELU(), nn.Conv2d(channels, channels, 3, stride=2, padding=1)]
            sides = (-(-sides[0] // 2), -(-sides[1] // 2))
        self.stem = nn.Sequential(*layers)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GELU(),
                nn.Conv2d(channels, channels, 3, padding=1),
                nn.GELU(),
                nn.Conv2d(channels, channels, 1),
            )
            for _ in range(_GRID_BLOCKS)
        )
        self.out = nn.Sequential(
            nn.GELU(), nn.Flatten(), Dropout(0.2), nn.Linear(channels * sides[0] * sides[1], width)
        )

    def forward(self, cells: Tensor) -> Tensor:
        grid = self._grid
        planes = F.one_hot(cells.long(), len(grid.symbols) + 1)[..., 1:].float() if grid.symbols else cells
        states = self.stem(
            planes.reshape(-1, grid.height, grid.width, len(grid.symbols) or 1).permute(0, 3, 1, 2)
        )
        for block in self.blocks:
            states = states + block(states)
        vectors: Tensor = self.out(states)
        return vectors


class OwnEncoder(nn.Module):
    """The user's module. It gets each cell as the list or the mapping that it spells, or else as text."""

    def __init__(self, reference: str, width: int) -> None:
        super().__init__()
        self._reference, self._width, factory = reference, width, plugins.import_callable(reference)
        try:
            self.module = factory(width)
        except Exception as error:
            raise plugins.failure(reference, error) from error
        if not isinstance(self.module, nn.Module):
            raise InputError(f"{reference} must take a width and give a torch.nn.Module.")

    def forward(self, cells: Sequence[str]) -> Tensor:
        try:
            vectors = self.module([cell if (value := structured(cell)) is None else value for cell in cells])
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise plugins.failure(self._reference, error) from error
        if getattr(vectors, "shape", None) != (len(cells), self._width):
            found = list(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
            raise InputError(
                f"{self._reference} must give a tensor [{len(cells)}, {self._width}], not {found}."
            )
        return vectors
