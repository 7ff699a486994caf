import sys
from dataclasses import replace

import pytest

from bench_backends import Environment
from bench_backends.core.config.settings import parse_config
from bench_backends.core.environments.request import package_name
from bench_backends.core.planning.backends import Definitions
from bench_backends.core.planning.provision import environment_request
from bench_backends.core.registry import Registry
from bench_backends.core.secrets import without_credentials


def backend(**variant):
    return Definitions(parse_config({"backends": {"x": variant}}), Registry()).resolve("x").unswept


def request(**variant):
    return environment_request(backend(**variant), Registry())


def test_no_environment_unless_one_is_needed():
    assert request(use="inductor") is None
    assert request(use="nexfort", python=sys.executable) is None


def test_only_the_same_torch_and_python_can_share_packages():
    assert request(use="eager", packages=["diffusers==0.42.0"]).inherited_paths
    for variant in ({"packages": ["Torch==2.11.0"]}, {"python": "3.12"}):
        own = request(use="eager", **variant)
        assert not own.inherited_paths
        assert {"torch", "diffusers", "transformers"} <= set(map(package_name, own.packages))


def test_users_pin_replaces_a_declared_one():
    changed = request(use="nexfort", packages=["diffusers==0.33.0"])
    assert changed.overrides == ("diffusers==0.33.0",)
    assert changed.name != request(use="nexfort").name


@pytest.mark.parametrize(("module", "is_used"), [("json.decoder", True), ("json.absent", False)])
@pytest.mark.slow
def test_current_interpreter_is_used_only_if_the_import_works(module, is_used):
    eager = backend(use="eager")
    [stage] = eager.stack.stages
    spec = replace(
        stage.spec, environment=Environment(packages=("x",), unless_importable=(module,))
    )
    stack = replace(eager.stack, stages=(replace(stage, spec=spec),))
    assert (environment_request(replace(eager, stack=stack), Registry()) is None) is is_used


def test_rebuilt_wheel_gets_a_new_environment(tmp_path):
    wheel, names = tmp_path / "acme-1-py3-none-any.whl", set()
    for content in "ab":
        wheel.write_text(content)
        names.add(request(use="eager", packages=[str(wheel)]).name)
    assert len(names) == 2


@pytest.mark.parametrize(
    "package",
    [
        "torch>=2.4",
        "torch @ git+https://example.invalid/fork.git",
        "git+https://example.invalid/org/torch.git@feature/x",
        "git+https://example.invalid/org/torch@v2",
        "/wheels/torch-2.11.0-cp312-cp312-linux_x86_64.whl",
        "/checkouts/torch/",
    ],
)
def test_package_name(package):
    assert package_name(package) == "torch"


def test_credentials_are_removed():
    url = "git+https://me:secret@example.invalid/x.git@main"
    assert without_credentials(url) == "git+https://***@example.invalid/x.git@main"


def test_nexfort_is_lossy_only_when_it_quantises():
    assert backend(use="nexfort").stack.tolerance is None
    assert backend(use="nexfort", options={"quantize": "int8_dynamic"}).stack.tolerance == 0.1
