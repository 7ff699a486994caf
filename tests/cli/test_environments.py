"""Environments, built by the real uv."""

import subprocess
from importlib.metadata import version

import pytest
import torch
from PIL import Image

from bench_backends.core.worker.media import pixels, psnr_db
from support import COMMAND, bench, doc_blocks, example, planted_environment

pytestmark = [pytest.mark.slow, pytest.mark.installs]

[TWO_VERSIONS] = doc_blocks("docs/environments.md", "toml")
TOY = ["--workload", "toy", "--device", "cpu", "--samples", "2"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_BACKENDS_CACHE", str(tmp_path / "my cache"))
    return tmp_path / "my cache/environments"


def env_command(folder, *arguments):
    return subprocess.Popen(
        [*COMMAND, "env", *arguments],
        cwd=folder,
        env=planted_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def env(folder, *arguments, status=0):
    with env_command(folder, *arguments) as command:
        output = command.communicate()[0]
    assert command.returncode == status, output
    return output


def image_of(run, backend):
    return Image.open(run.out / run.ok(backend)["image"])


def test_two_versions_of_diffusers_in_one_run(tmp_path):
    run = bench(tmp_path, "--device", "cpu", "--samples", "2", config=TWO_VERSIONS)
    current, previous = run.ok("eager"), run.ok("previous")
    assert current["environment"]["diffusers"] == version("diffusers") != "0.42.0"
    assert previous["environment"]["diffusers"] == "0.42.0"
    assert previous["environment"]["torch"] == current["environment"]["torch"]
    assert previous["model"]["fingerprint"] == current["model"]["fingerprint"]
    assert "0.42.0" in run.stdout
    assert "only diffusers==0.42.0" in run.stderr


def test_the_manuals_commands(tmp_path, cache):
    (tmp_path / "bench.toml").write_text(TWO_VERSIONS)
    create, listing, remove = (
        line.split()[2:] for line in doc_blocks("docs/environments.md", "sh")[0].splitlines()
    )
    assert "Building" in env(tmp_path, *create)
    assert "Building" not in env(tmp_path, *create)
    assert "ready" in env(tmp_path, *listing)
    assert "Did you mean 'diffusers'" in env(tmp_path, "remove", "difusers", status=2)
    assert "unknown environment" in env(tmp_path, "remove", "..", status=2)
    env(tmp_path, *remove)
    assert not [path for path in cache.iterdir() if path.is_dir()]


def test_dry_run_counts_on_an_environment_that_it_does_not_build(tmp_path, cache):
    run = bench(tmp_path, *TOY, "--dry-run", config=TWO_VERSIONS)
    assert (run.status, run.stdout.count("will run"), cache.exists()) == (0, 2, False)
    assert "would be built" in run.stderr
    forbidden = bench(tmp_path, *TOY, "--dry-run", "--no-install")
    assert (forbidden.status, forbidden.stdout.count("will run")) == (1, 1)


def test_simultaneous_builds_build_once(tmp_path):
    (tmp_path / "bench.toml").write_text(TWO_VERSIONS)
    commands = [env_command(tmp_path, "create", "previous") for _ in range(3)]
    outputs = [command.communicate()[0] for command in commands]
    assert [command.returncode for command in commands] == [0, 0, 0]
    assert sum("Building its environment" in output for output in outputs) == 1


def test_half_built_environment_is_never_used(tmp_path, cache):
    (tmp_path / "bench.toml").write_text(TWO_VERSIONS)
    env(tmp_path, "create", "previous")
    [marker] = cache.glob("*/ready.json")
    marker.unlink()  # as if the builder had been killed
    assert "unfinished" in env(tmp_path, "list")
    row = bench(tmp_path, *TOY, "--no-install").rows["previous"]
    assert row["status"] == "unavailable"
    assert "bench-backends env create previous" in row["reason"]
    assert "Building" in env(tmp_path, "create", "previous")


@pytest.mark.parametrize(
    ("pin", "offline", "reason"),
    [
        ("diffusers==999", "0", "no version of diffusers==999"),
        ("diffusers==0.42.0", "1", "network"),
    ],
)
def test_failed_install_costs_only_its_row(tmp_path, cache, pin, offline, reason):
    config = f'[backends.other]\nuse = "honest"\npackages = ["{pin}"]'
    variables = {"UV_OFFLINE": offline, "UV_CACHE_DIR": str(tmp_path / "uv")}
    run = bench(tmp_path, *TOY, "--backends", "other,honest", config=config, **variables)
    assert [row["status"] for row in run.rows.values()] == ["ok", "unavailable", "ok"]
    assert reason in run.rows["other"]["reason"].lower()
    assert not [path for path in cache.iterdir() if path.is_dir()]


def test_checkout_and_git_url(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "pyproject.toml").write_text('[project]\nname = "bench-sample"\nversion = "1"')
    (project / "bench_sample.py").write_text("print('committed')")
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in ("init -q", "add .", "commit -qm sample"):
        subprocess.run([*git, *step.split()], check=True)
    (tmp_path / "bench.toml").write_text(
        'backends.live = { use = "eager", packages = ["./project"] }\n'
        f'backends.pinned = {{ use = "eager", packages = ["git+{project.as_uri()}"] }}'
    )
    lines = env(tmp_path, "create", "live", "pinned").splitlines()[-2:]
    (project / "bench_sample.py").write_text("print('edited since')")
    pythons = [line.partition("runs under ")[2] for line in lines]
    printed = [
        subprocess.check_output([p, "-c", "import bench_sample"], text=True) for p in pythons
    ]
    assert printed == ["edited since\n", "committed\n"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would get flux-dev")
def test_inductor_beside_the_real_nexfort(tmp_path, vectorised):
    _, *arguments = doc_blocks("docs/environments.md", "sh")[1].split()
    run = bench(tmp_path, *arguments, "--samples", "3", "--set", "workload.depth=1")
    (tmp_path / "example").mkdir()
    thorough = bench(tmp_path / "example", *example("flux-nexfort", "flux-tiny"), "--steps", "2")
    env(tmp_path, "remove", "nexfort")
    inductor, nexfort = run.ok("inductor"), run.ok("nexfort")
    assert run.status == 0
    assert "about 5.2 GB" in run.stderr
    assert nexfort["environment"]["torch"].startswith("2.4.0")
    assert "nexfort==0.1.dev275" in nexfort["environment"]["packages"]
    assert "2.4.0" in run.stdout
    assert nexfort["targets"].keys() == inductor["targets"].keys()
    for target in nexfort["targets"].values():
        assert (target["compiled"], target["eager_share"]) == (True, 0)
    # The same weights and the same inputs give the same picture.
    assert nexfort["model"]["fingerprint"] == inductor["model"]["fingerprint"]
    assert psnr_db(*(pixels([image_of(run, name)]) for name in ("nexfort", "eager"))) > 50

    transformer = thorough.ok("nexfort")["targets"]["transformer"]
    assert (transformer["compiled"], transformer["notes"]["fused_qkv_layers"] > 0) == (True, True)
    assert transformer["first_call_s"] * 1000 > transformer["time"]["mean_ms"]
    assert thorough.rows["inductor-exhaustive"]["status"] == "unavailable"
