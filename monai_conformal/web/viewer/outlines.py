"""A mask's outline as an SVG path, along the edges of its pixels, so that it is exact at any zoom."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray


def outline(mask: NDArray[np.bool_]) -> str:
    """Closed loops with the mask to their right. The top left corner of the first pixel is (0, 0)."""
    padded = np.pad(mask, 1).view(np.int8)
    leaving: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for is_level, edges in ((True, np.diff(padded, axis=0)), (False, -np.diff(padded, axis=1).T)):
        for sign in (1, -1):
            lines, ends = np.nonzero(np.diff(edges == sign, axis=1))  # each straight run begins and ends in one line
            for line, run in zip(lines[::2].tolist(), ends.reshape(-1, 2)[:, ::sign].tolist(), strict=True):
                start, end = ((along, line) if is_level else (line, along) for along in run)
                leaving[start].append(end)
    path = []
    for first, onward in leaving.items():
        while onward:
            path.append(f"M{first[0]} {first[1]}")
            point = first
            while (following := leaving[point].pop()) != first:
                path.append(f"H{following[0]}" if following[1] == point[1] else f"V{following[1]}")
                point = following
            path.append("Z")
    return "".join(path)
