"""A log on the device. Appending only launches kernels on fixed buffers, so a graph's replay appends too."""

import torch


class RowLog:
    def __init__(self, capacity):
        self._capacity, self._columns, self._count = capacity, {}, None

    def append(self, **columns):
        """The first call allocates, so it must not be captured. Warm-up's rows, which nobody takes, wrap around."""
        first = next(iter(columns.values()))
        if self._count is None:
            self._count = torch.zeros((), dtype=torch.int64, device=first.device)
            self._columns = {name: rows.new_zeros((self._capacity, *rows.shape[1:])) for name, rows in columns.items()}
        places = (torch.arange(len(first), device=first.device) + self._count) % self._capacity
        for name, rows in columns.items():
            self._columns[name].index_copy_(0, places, rows)
        self._count += len(first)

    def clear(self):
        if self._count is not None:
            self._count.zero_()

    def take(self):
        """Views, which last until the next append."""
        count = int(self._count)
        assert count <= self._capacity, f"a step logged {count} rows, and there is room for {self._capacity}"
        self.clear()
        return {name: rows[:count] for name, rows in self._columns.items()}
