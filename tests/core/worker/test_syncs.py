import warnings

import torch

from bench_backends.core.worker.profiling import find_syncs


def test_sync_is_put_at_the_line_outside_torch_and_counted(monkeypatch):
    """On a GPU, torch's C++ gives this warning; `tests/gpu` checks that half."""

    def item(_):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    item.__code__ = item.__code__.replace(co_filename=torch.__file__)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)

    def work():
        for _ in range(3):
            item(torch.ones(1))

    [sync] = find_syncs(work)
    assert (sync.code, sync.count) == ("item(torch.ones(1))", 3)
