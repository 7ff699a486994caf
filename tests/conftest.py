import gc
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import pytest

# Tests run side by side, and spinning thread pools would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Inductor's C++ builds in two thirds of the time without vector intrinsics. See `vectorised`.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# AOTInductor's wrapper only calls the kernels, and optimising it is a sixth of a compile.
os.environ.setdefault("AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "O0")

import torch

import warm_workers
from bench_backends import Call, Target
from bench_backends.core.models.precision import matmul_precision
from support import HAS_WARM_WORKERS, ROOT

BIN = ROOT / "tests/bin"
runpy.run_path(BIN / "sitecustomize.py")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(BIN)]))

# Triton chooses between its compiler and its interpreter as it is imported, which torch may do.
if not torch.cuda.is_available():
    with patch.dict(os.environ, TRITON_INTERPRET="1"):
        import_module("bench_backends.backends.fused.families.video_vae")  # and every kernel
        import_module("triton.experimental.gluon")  # the first launch would, and must agree


@pytest.fixture(scope="session", autouse=True)
def fp8_is_rounded_as_on_a_gpu():
    """Triton's interpreter drops the carry when it rounds up, which more than doubles the error."""
    interpreter = import_module("triton.runtime.interpreter")
    convert = interpreter._convert_float

    def rounded(values, source, target, *mode):
        if not (source.is_fp32() and target.is_fp8e4nv()):
            return convert(values, source, target, *mode)
        return (
            torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        )

    with patch.object(interpreter, "_convert_float", rounded):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def _warm_workers():
    with warm_workers.server() if HAS_WARM_WORKERS else nullcontext():
        yield


@pytest.fixture(autouse=True, scope="session")
def _shared_builds(tmp_path_factory):
    run = tmp_path_factory.getbasetemp()
    folder = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "builds"
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as variables:
        if compiler := shutil.which("g++"):
            variables.setenv("REAL_GXX", compiler)
            variables.setenv("SHARED_BUILDS", str(folder))
            variables.setenv("QUICK_BUILDS", "1")
            variables.setenv("PATH", str(BIN), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def _own_gpu_lock(request, monkeypatch):
    """No test asserts a speed, so those on a GPU need not take turns."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("BENCH_BACKENDS_LOCKS", str(request.getfixturevalue("tmp_path")))


@pytest.fixture(autouse=True)
def _gpu_memory_goes_back():
    """Or each process would keep what its largest test took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield
    torch.compiler.reset()
    if matmul_precision() != "highest":  # torchao turns TF32 on
        torch.set_float32_matmul_precision("highest")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton's interpreter is used only where there is no GPU")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return request.param


@pytest.fixture
def vectorised(monkeypatch):
    """Workers generate the same C++ as a user's, and build it with the same flags."""
    monkeypatch.delenv("TORCHINDUCTOR_VEC_ISA_OK")
    monkeypatch.delenv("QUICK_BUILDS")


@pytest.fixture
def target_of():
    def make(module, *args, **kwargs):
        module.eval().requires_grad_(False)
        device = next(module.parameters()).device
        return Target("model", module, "forward", module.forward, [Call(args, kwargs)], device)

    return make


@pytest.fixture(scope="session")
def build():
    """Builds a registered workload on the CPU, as a worker would."""
    from bench_backends.core.registry import Registry

    def make(name, dtype=torch.float32, device="cpu", **options):
        from pkgutil import resolve_name

        spec = Registry().workload(name)
        options = spec.options(**{**spec.defaults, **spec.fixed, **options})
        return resolve_name(spec.factory)(options, torch.device(device), dtype)

    return make


@pytest.fixture
def baseline_of(tmp_path):
    """Eager's half of a job, in this process. The backend is for a `Compilation` of it."""
    from bench_backends.core.protocol import FactoryRef, Job
    from bench_backends.core.worker.baseline import Baseline
    from bench_backends.core.worker.measuring import Meter
    from bench_backends.core.worker.phases import Phases
    from bench_backends.core.worker.telemetry import Telemetry

    def make(workload, backend="bench_backends.backends.eager:Eager", options_type=None, **options):
        options_type = options_type or "bench_backends:BackendOptions"
        factory = FactoryRef(backend, options_type, {"targets": "default"} | options)
        run = {"device": workload.device.type, "dtype": "", "matmul_precision": "highest"}
        job = Job(
            stages={"compiler": factory},
            targets=factory.options["targets"],
            workload=factory,
            samples=3,
            **run,
        )
        meter = Meter(job, Telemetry(workload.device), Phases(tmp_path))
        return Baseline(workload, meter, tmp_path / "records")

    return make


@pytest.fixture(scope="session")
def _unet_package(tmp_path_factory):
    """Without its dependencies: they include a torchvision that may not match this torch."""
    folder = tmp_path_factory.mktemp("lumiere")
    if not find_spec("denoising_diffusion_pytorch"):
        install = ["install", "-q", "--no-deps", "--target", folder, "denoising-diffusion-pytorch"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder


@pytest.fixture
def lumiere_path(_unet_package, monkeypatch):
    monkeypatch.syspath_prepend(_unet_package)
    monkeypatch.setenv("PYTHONPATH", str(_unet_package), prepend=os.pathsep)
    yield
    sys.modules.pop("denoising_diffusion_pytorch", None)
