import json
import shutil

import pytest

from bench_backends import BenchError, export
from bench_backends.core.files import file_digests
from bench_backends.core.results.exports import read_manifest
from support import row, run_of


@pytest.fixture
def run(tmp_path):
    (saved := tmp_path / "job/compiled").mkdir(parents=True)
    (saved / "a.pt2").write_text("compiled")
    facts = {"built_with": {}, "targets": {}, "files": file_digests(saved)}
    (tmp_path / "job/built-for.json").write_text(json.dumps(facts))
    return run_of(row("aoti", 1, saved="job/compiled"), folder=tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("compiled/a.pt2", "compi", "a.pt2 is missing, changed or new"),
        ("compiled/a.pt2", None, "a.pt2 is missing, changed or new"),
        ("compiled/b.pt2", "", "b.pt2 is missing, changed or new"),
        ("built-for.json", "{", "built-for.json is damaged"),
        ("built-for.json", "{}", "built-for.json is damaged: built_with"),
        ("built-for.json", None, "cannot read .*built-for.json"),
    ],
)
def test_damaged_run_is_not_exported(run, tmp_path, name, content, message):
    file = tmp_path / "job" / name
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(BenchError, match=message):
        export(run, "aoti", tmp_path / "to")
    assert not (tmp_path / "to").exists()


def test_run_without_digests_is_exported_with_a_warning(run, tmp_path):
    (tmp_path / "job/built-for.json").write_text('{"built_with": {}, "targets": {}}')
    with pytest.warns(UserWarning, match="cannot be detected"):
        export(run, "aoti", tmp_path / "to")
    assert list(read_manifest(tmp_path / "to").files) == ["a.pt2"]


def test_empty_folder_is_filled_and_not_replaced(run, tmp_path):
    (to := tmp_path / "to").mkdir()
    to.chmod(0o700)
    before = to.stat()
    export(run, "aoti", to)
    assert (to.stat().st_ino, to.stat().st_mode) == (before.st_ino, before.st_mode)
    assert sorted(path.name for path in to.iterdir()) == ["compiled", "manifest.json"]
    shutil.rmtree(to)
    to.symlink_to("nowhere")
    with pytest.raises(BenchError, match="already exists"):
        export(run, "aoti", to)
