"""The layers of any network, found from the order and shapes of its tensors."""

from collections.abc import Sequence
from itertools import pairwise, takewhile

import numpy as np

from fedasr.models.layout import FRONT_END, Layout, Shapes

# Repeats that hold less of a network are parts of something else, such as of its front end.
_LEAST_SHARE = 0.2
_LEAST_NARROWING, _HIGHEST_RANK = 4, 256


def infer_layout(shapes: Shapes, state_shapes: Shapes, output: str | None = None) -> Layout:
    """Layers are blocks of shapes that repeat. Without any, each matrix starts one."""
    names = list(shapes)
    matrices = [position for position, name in enumerate(names) if len(shapes[name]) > 1]
    blocks = _blocks(names, shapes, range(len(names)))
    if not blocks:
        # The first matrix is then the front end, and the last the head.
        blocks = [range(*ends) for ends in pairwise(matrices[1:])]
    front = blocks[0].start if blocks else matrices[1] if len(matrices) > 1 else 0
    layers = dict.fromkeys(names[:front], FRONT_END)
    for number, block in enumerate(blocks, 1):
        layers |= {names[position]: f"layer {number}" for position in block}
    adapters = _adapters(shapes)
    loose = [names[p] for p in matrices if names[p] not in layers and names[p] not in adapters]
    if not output:
        # A head comes last, unless it is tied to the token embeddings, which have the most rows.
        is_last = loose and loose[-1] == names[matrices[-1]]
        output = loose[-1] if is_last else max(loose, key=lambda n: shapes[n][0], default="")
    return Layout(
        shapes, state_shapes=state_shapes, layers=layers, adapters=adapters, output=output
    )


def _blocks(names: Sequence[str], shapes: Shapes, span: range) -> list[range]:
    """Those of the longest repeat in the span, and of the repeats on either side of it."""
    kinds = {shape: kind for kind, shape in enumerate(dict.fromkeys(shapes.values()))}
    codes = np.array([kinds[shapes[names[position]]] for position in span])
    is_matrix = np.array([len(shapes[names[position]]) > 1 for position in span])
    covered, period, first, slack = 0, 0, 0, 0
    for width in range(1, len(span) // 2 + 1):
        repeats = np.concatenate([[False], codes[width:] == codes[:-width], [False]])
        for start, stop in np.flatnonzero(np.diff(repeats)).reshape(-1, 2).tolist():
            count, rest = divmod(stop - start + width, width)
            if count > 1 and count * width > covered and is_matrix[start : start + width].any():
                covered, period, first, slack = count * width, width, span.start + start, rest
    if not covered or covered < _LEAST_SHARE * len(names):
        return []

    def seam(position: int) -> tuple[int, bool]:
        """Lowest between modules that have little in common, and in a list before a matrix."""
        before, name = names[position + period - 1 : position + period + 1]
        agree = (a == b for a, b in zip(before.split("."), name.split("."), strict=False))
        return sum(takewhile(bool, agree)), len(shapes[name]) < 2

    first = min(range(first, first + slack + 1), key=seam)
    return [
        *_blocks(names, shapes, range(span.start, first)),
        *(range(start, start + period) for start in range(first, first + covered, period)),
        *_blocks(names, shapes, range(first + covered, span.stop)),
    ]


def _adapters(shapes: Shapes) -> frozenset[str]:
    """Pairs of matrices in a row, without a bias, that narrow to a few channels and widen again."""
    found: set[str] = set()
    for (down, narrowing), (up, widening) in pairwise(shapes.items()):
        fits = len(narrowing) == len(widening) == 2 and narrowing[0] == widening[1]
        if fits and narrowing[0] <= min(narrowing[1] / _LEAST_NARROWING, _HIGHEST_RANK):
            found |= {down, up}
    return frozenset(found)
