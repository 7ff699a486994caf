"""What a resumed run must find unchanged, and where it may be stored."""

import json
import os
from pathlib import Path

import pytest

from bench_backends import ConfigError, compare
from bench_backends.core.planning import checking
from bench_backends.core.protocol import ProbeReport

FILES = {
    "code/m.py": "import torch\ndef build():\n    from nets.unet import Net\n",
    "code/nets/__init__.py": "",
    "code/nets/unet.py": "from . import layers\nfrom ..sizes import WIDTH\n",
    "code/nets/layers.py": "from nets import unet\n",
    "code/sizes.py": "WIDTH = 8\n",
    "code/unused.py": "",
    "w.pt": "weights",
    "model/model_index.json": "{}",
    "model/unet/weights.bin": "weights",
    "model/.cache/lock": "",
    "scratch/log": "",
}
ARGUMENTS = {"weights": "w.pt", "folders": ["model", "scratch"]}


@pytest.fixture
def resume(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "probe", lambda *_, **__: ProbeReport())
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)

    def run(out="out", **settings):
        settings |= {"out": out, "device": "cpu", "resume": True, "budget": 1e-9}
        options = {"arguments": ARGUMENTS}
        return compare("eager", "code/m.py:build", workload_options=options, **settings)

    return run


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("code/nets/__init__.py", "the file code/nets/__init__.py"),
        ("code/nets/layers.py", "the file code/nets/layers.py"),
        ("code/sizes.py", "the file code/sizes.py"),
        ("w.pt", "the file w.pt"),
        ("model/unet/weights.bin", "the model in model"),
    ],
)
def test_changed_input_is_refused_by_name(resume, file, named):
    resume()
    Path(file).write_text("WEIGHTS")
    with pytest.raises(ConfigError, match=f"cannot resume out: {named} was"):
        resume()


def test_large_file_with_other_weights_of_the_same_size_is_refused(resume):
    Path("w.pt").write_bytes(bytes(2**24))
    resume()
    Path("w.pt").write_bytes(bytes(2**23) + b"1" * 2**20 + bytes(2**23 - 2**20))
    with pytest.raises(ConfigError, match=r"the file w\.pt was"):
        resume()


def test_other_files_and_new_dates_do_not_matter(resume):
    before = resume("model/out").setup
    for name in ("code/unused.py", "scratch/log", "model/.cache/lock"):
        Path(name).write_text("changed")
    os.utime("w.pt", (0, 0))
    assert resume("model/out").setup == before


def test_run_stored_without_these_digests_resumes(resume):
    setup, file = resume().setup, Path("out/results.json")
    stored = json.loads(file.read_text())
    stored["setup"] = {
        k: v for k, v in setup.items() if not k.startswith(("the file", "the model"))
    }
    del stored["cut_short_s"]
    assert stored["setup"] != setup
    file.write_text(json.dumps(stored))
    assert resume().setup == setup


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize(
    ("out", "cause"),
    [("w.pt", "Not a directory"), ("w.pt/a/b", "Not a directory"), ("used", "a run's folder jobs")],
)
def test_dry_run_refuses_the_folders_that_a_run_refuses(resume, out, cause, dry_run):
    Path("used/jobs/01-eager").mkdir(parents=True)
    with pytest.raises(ConfigError, match=cause):
        resume(out, dry_run=dry_run)
