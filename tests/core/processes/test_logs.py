import io
import os
import sys
import tracemalloc

import pytest

from bench_backends.core.processes import logs
from bench_backends.core.processes.process import supervise
from bench_backends.core.secrets import Secrets
from bench_backends.reports import html
from support import row, run_of

SECRETS = Secrets({"LICENCE": "f0r-your-eyes", "PEM": "first-l1ne\nsecond-l1ne"})


def written(*pieces):
    writer = logs.LogWriter(file := io.BytesIO(), SECRETS)
    for piece in pieces:
        writer.write(piece)
    writer.finish()
    return file.getvalue()


@pytest.mark.parametrize("start", [b"", b"\xff\n", b"x" * 2**21], ids=len)
def test_secret_that_arrives_in_pieces_is_hidden(start):
    pieces = [start + b" f0r-yo", b"ur-eyes first-l1ne\n", b"second-l1ne"]
    assert written(*pieces) == start + b" *** ***\n***"


def test_log_beyond_the_limit_keeps_its_start_and_its_end(monkeypatch):
    monkeypatch.setattr(logs, "LARGEST_LOG_BYTES", 6)
    log = written(b"start\n", *[b"1234567\n" * 2**13] * 3, b"the end\n")
    assert log.startswith(b"start\n\n[131,080 bytes of this log are left out]\n")
    assert log.endswith(b"1234567\nthe end\n")


def test_long_log_is_never_held_in_memory(tmp_path):
    log, script = tmp_path / "log", "for _ in range(2**12): print('.' * 4095)\nprint('the end')"
    run = run_of(row("eager", 1, status="failed", reason="broke", log="log"), folder=tmp_path)
    html.render(run)  # compiles the templates
    tracemalloc.start()
    try:
        supervise([sys.executable, "-c", script], os.environ, log, 600)
        last, page = logs.last_line(log), html.render(run)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (last, "the end" in page, log.stat().st_size) == ("the end", True, 2**24 + 8)
    assert peak < 2**23
