import os
import sys

from bench_backends.core.processes.process import supervise


def test_last_words_of_a_child_reach_its_watcher(tmp_path):
    log, go, seen = tmp_path / "log", tmp_path / "go", []
    script = f"import os\nwhile not os.path.exists({str(go)!r}): pass\nprint('bye')\nexit(3)"

    def watch():
        seen.append(log.read_text())
        if not go.exists():
            go.touch()
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)

    assert supervise([sys.executable, "-c", script], os.environ, log, 60, watch) == 3
    assert seen[-1] == "bye\n"
