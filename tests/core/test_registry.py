from importlib.metadata import EntryPoint, entry_points

import pytest

from bench_backends.core.registry import Registry

PREAMBLE = "from bench_backends import BackendSpec, hookimpl\n"
REGISTER = "@hookimpl\ndef bench_register_backends(): "


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("raise SystemExit(3)", "SystemExit"),
        ("@hookimpl\ndef bench_register_backend(): pass", "unknown hook"),
        (REGISTER + "return 1 / 0", "ZeroDivisionError"),
        (REGISTER + "return ['acme']", "no BackendSpec"),
        (REGISTER + "return [BackendSpec('aoti', 'x:y')]", "taken by bench-backends"),
    ],
)
def test_broken_plugin_is_named_and_breaks_nothing(tmp_path, monkeypatch, source, problem):
    module = f"plugin_{abs(hash(source))}"
    (tmp_path / f"{module}.py").write_text(PREAMBLE + source)
    monkeypatch.syspath_prepend(tmp_path)
    built_in = [p for p in entry_points(group="bench_backends") if p.dist.name == "bench-backends"]
    registry = Registry([EntryPoint("acme", module, "bench_backends"), *built_in])
    [reported] = registry.problems
    assert reported.startswith("acme: ")
    assert problem in reported
    assert registry.backends["aoti"].factory.startswith("bench_backends.")
