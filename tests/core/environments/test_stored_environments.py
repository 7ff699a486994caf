"""Building and removing touch only what bench-backends made, and store no token."""

import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bench_backends import BenchError, ConfigError
from bench_backends.cli.environments import remove_environments
from bench_backends.core.environments.cache import all_stored, stored
from bench_backends.core.environments.installer import InstallError
from bench_backends.core.environments.request import EnvironmentRequest

TOKEN = "abcdef123456"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_BACKENDS_CACHE", str(tmp_path))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    return tmp_path / "environments"


def put(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("mine")
    return file


def request(*packages):
    return EnvironmentRequest(label="bar", python=sys.executable, packages=packages)


@pytest.mark.parametrize("name", ["", "my", "notes", "my-notes", "backup", "backup-2024010112"])
def test_other_folders_in_the_cache_are_no_environments(cache, name):
    files = [put(cache / f"{f}/venv/plan") for f in ("notes", "my-notes", "backup-2024010112")]
    with pytest.raises(ConfigError, match="unknown environment"):
        remove_environments([name])
    assert (all_stored(), [file.read_text() for file in files]) == ([], ["mine"] * 3)


def test_removal_keeps_what_the_user_put_beside_an_environment(cache):
    folder = cache / "bar-0123456789"
    for name in ("uv.log", "ready.json", "pins.txt", "venv/bin/python", "notes.txt"):
        put(folder / name)
    remove_environments(["bar"])
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_build_refuses_a_folder_that_is_not_its_own(cache):
    environment = stored(request())
    file = put(environment.folder / "venv/plan")
    with pytest.raises(InstallError, match="venv is in the way"):
        environment.build(request(), print, print)
    assert file.read_text() == "mine"


def test_damaged_marker_gets_a_message(cache):
    put(stored(request()).folder / "ready.json")
    with pytest.raises(BenchError, match=r"ready\.json is damaged"):
        print(stored(request()).pins)


class PrivateFiles(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.path.endswith(f"?token={TOKEN}"):
            return super().send_head()
        return self.send_error(403)


@pytest.mark.parametrize("name", ["bar @ ", ""])
def test_token_reaches_the_server_and_no_file(cache, tmp_path, name):
    wheel = "bar-1-py3-none-any.whl"
    with zipfile.ZipFile(tmp_path / wheel, "w") as files:
        files.writestr("bar.py", "")
        files.writestr("bar-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: bar\nVersion: 1\n")
        files.writestr("bar-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr("bar-1.dist-info/RECORD", "")
    said = []
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(PrivateFiles, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{wheel}"
        wanted = request(f"{name}{url}?token={TOKEN}")
        try:
            stored(wanted).build(wanted, said.append, said.append)
        finally:
            server.shutdown()
    assert stored(wanted).pins == [f"bar @ {url}?token=***"]
    assert list(cache.glob("*/venv/lib/*/site-packages/bar.py"))
    files = (file for file in cache.rglob("*") if file.is_file() and not file.is_symlink())
    assert [file for file in files if TOKEN.encode() in file.read_bytes()] == []
    assert TOKEN not in str(said)
