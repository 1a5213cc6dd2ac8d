"""Shapes by name, which is how a user's own retriever refers to them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from cpg3d.errors import UserError
from cpg3d.storage.shapenet import resolve_class_name

type RankShapes = Callable[[np.ndarray], Sequence[Sequence[str]]]
"""A user's retriever. It maps (B, S, S, 4) uint8 RGBA views to each view's shape names, best first."""


class ShapeNames:
    """Resolves `CLASS/ID`, or an id that only one shape has. `owner` names the set of shapes in error messages."""

    def __init__(self, ids: Sequence[str], categories: Sequence[str], owner: object) -> None:
        self.owner = owner
        self.classes = set(categories)
        self.names = [f"{category}/{shape_id}" for category, shape_id in zip(categories, ids, strict=True)]
        self.indices_by_name = {name: index for index, name in enumerate(self.names)}
        self.indices_by_id: dict[str, list[int]] = defaultdict(list)
        for index, shape_id in enumerate(ids):
            self.indices_by_id[shape_id].append(index)

    def find_index(self, name: str) -> int:
        """Return the shape's index. A class may also be given as its synset id."""
        if not isinstance(name, str):
            raise UserError(f"a shape's name is its id or CLASS/ID, as a string, not {name!r}")
        class_name, _, shape_id = name.partition("/")
        index = self.indices_by_name.get(f"{resolve_class_name(class_name, self.classes)}/{shape_id}")
        if index is not None:
            return index
        indices = self.indices_by_id.get(name)
        if not indices:
            raise UserError(f"{self.owner} has no {name}")
        if len(indices) > 1:
            raise UserError(f"{name} could be {self.names[indices[0]]} or {self.names[indices[1]]}; give its class too")
        return indices[0]

    def find_indices(self, names: Sequence[str]) -> np.ndarray:
        """Return the indices of a ranking, in order and without repeats."""
        if isinstance(names, str):
            raise UserError(f"a ranking is a list of names, not {names!r}")
        return np.array(list(dict.fromkeys(map(self.find_index, names))), int)

    def rank_views(self, rank_shapes: RankShapes, views: np.ndarray) -> list[np.ndarray]:
        """Return the indices of the shapes that `rank_shapes` names for each of the (B, S, S, 4) `views`."""
        rankings = list(rank_shapes(views.copy()))
        if len(rankings) != len(views):
            raise UserError(f"the retriever returned {len(rankings)} rankings for {len(views)} images")
        return [self.find_indices(names) for names in rankings]


def get_retriever_name(rank_shapes: RankShapes) -> str:
    return getattr(rank_shapes, "__name__", type(rank_shapes).__name__)
