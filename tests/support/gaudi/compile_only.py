"""`PT_COMPILE_ONLY_MODE`, under which vllm-gaudi warms up: the bridge compiles each recipe and launches none."""

from torch.utils._python_dispatch import _disable_current_modes

from tests.support.gaudi.graphs import bytes_of, spoil, storage_of
from tests.support.gaudi.watching import Watcher, is_view, issuer, tensors_in, written_by


class CompileOnly(Watcher):
    """On leaving, what dsa-indexer computed within is garbage, and what it wrote is undone. Uploads stay valid.

    A server's own operators are left alone, since on a CPU its host tensors look like its device's.
    """

    def __init__(self):
        super().__init__()
        self._computed = set()
        self._before = {}

    def see(self, func, args, kwargs):
        if is_view(func) or issuer() != "dsa_indexer":
            return func(*args, **kwargs)
        read = {storage_of(tensor) for tensor in tensors_in(args)}
        if func.overloadpacket.__name__ in ("_local_scalar_dense", "equal", "nonzero") and read & self._computed:
            raise RuntimeError(f"{func} reads a result that compile-only mode did not compute")
        for storage in map(storage_of, written_by(func, args, kwargs)):
            if storage not in self._computed and storage not in self._before:
                with _disable_current_modes():
                    self._before[storage] = bytes_of(storage).clone()
        result = func(*args, **kwargs)
        self._computed |= {storage_of(tensor) for tensor in tensors_in(result)} - read - self._before.keys()
        return result

    def undo(self):
        for storage in self._computed:
            if not storage.expired():
                spoil(storage)
        with _disable_current_modes():
            for storage, before in self._before.items():
                if not storage.expired():
                    bytes_of(storage).copy_(before)
