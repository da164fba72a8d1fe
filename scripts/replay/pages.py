"""The pages of a bounded cache: who uses each, and which prefix it still holds."""

import random
from collections import OrderedDict
from collections.abc import Hashable, Sequence


class PagePool:
    """A page may have a name, which says what it holds. It keeps the name while free, until it is needed again."""

    def __init__(self, num_pages: int, rng: random.Random) -> None:
        self.evictions = 0
        # Shuffled, so that no request's pages are adjacent or in order. Pages are taken from the front.
        self._free = OrderedDict.fromkeys(rng.sample(range(num_pages), num_pages))
        self._users = [0] * num_pages
        self._pages: dict[Hashable, int] = {}
        self._names: dict[int, Hashable] = {}

    def find_prefix(self, names: Sequence[Hashable]) -> list[int]:
        """The pages of the leading names, as far as all are cached."""
        pages = []
        for name in names:
            if name not in self._pages:
                break
            pages.append(self._pages[name])
        return pages

    def acquire(self, shared: list[int], total: int) -> list[int] | None:
        """`shared`, then fresh pages up to `total`; or None, changing nothing, if too few are free."""
        if total - len(shared) > len(self._free) - sum(page in self._free for page in shared):
            return None
        for page in shared:
            self._free.pop(page, None)
        pages = shared + [self._take_fresh() for _ in range(total - len(shared))]
        for page in pages:
            self._users[page] += 1
        return pages

    def publish(self, page: int, name: Hashable) -> None:
        """Offers a finished page for sharing, unless another request computed the same one first."""
        if name not in self._pages:
            self._pages[name], self._names[page] = page, name

    def release(self, pages: list[int]) -> None:
        # Last page first: a prefix is of no use once its head is evicted.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._names)

    def _take_fresh(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._names:
            del self._pages[self._names.pop(page)]
            self.evictions += 1
        return page
