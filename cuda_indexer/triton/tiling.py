"""Cuts rows into the tiles, segments and lists that selection.py ranks, and sizes their scratch."""

from dsa_indexer.intmath import ceil_div, pow2_ceil

TILES = (4096, 8192, 16384)
LEAST_DEPTH = 512
LEAST_GROUP = 4  # one 16-byte load
# Segments this few and this long are read sooner by a kernel of their own, despite its launch.
SPREAD_SEGMENTS, SPREAD_KEYS = 128, 16384


class Selector:
    def __init__(self, topk: int) -> None:
        self.topk = topk
        self.depth = max(pow2_ceil(topk), LEAST_DEPTH)
        self.tiles = [tile for tile in TILES if tile >= 2 * self.depth]
        self._most_lists = TILES[-1] // self.depth

    def segment_keys(self, tile: int) -> int:
        group = tile // self.depth
        return tile * group if group >= LEAST_GROUP else tile

    def distinct_windows(self, widest: int) -> set[int]:
        """Windows, up to `widest`, that between them launch every variant of the maxima and segment kernels."""
        return {min(keys, widest) for keys in map(self.segment_keys, self.tiles)}

    def kernels(self, keys: int, window: int) -> list[tuple[str, int]]:
        """The variants that `TritonRanking` launches for one such row."""
        tile, segments = self.tiling(window)
        used = {
            ("segment", tile): True,
            ("maxima", tile): spreads(window, tile, segments),
            ("merge", 0): self.lists(keys, window),
        }
        return [variant for variant, launched in used.items() if launched]

    def widest_window(self, keys: int) -> int:
        """The most keys to take at once, of rows that see `keys`. Later windows carry a list of their own."""
        segment = self.segment_keys(TILES[-1])
        return keys if keys <= self._most_lists * segment else (self._most_lists - 1) * segment

    def segment_words(self, window: int) -> int:
        tile, segments = self.tiling(window)
        return segments * (tile + 2 * self.depth)

    def list_words(self, keys: int, window: int) -> int:
        return 2 * self.depth * self.lists(keys, window)

    def tiling(self, window: int) -> tuple[int, int]:
        tile = next((tile for tile in self.tiles if self.segment_keys(tile) >= window), TILES[-1])
        return tile, max(ceil_div(window, self.segment_keys(tile)), 1)

    def lists(self, keys: int, window: int) -> int:
        lists = self.tiling(window)[1] + (keys > window)
        return lists if lists > 1 else 0


def spreads(window: int, tile: int, segments: int) -> bool:
    return window > max(tile, SPREAD_KEYS) and segments <= SPREAD_SEGMENTS
