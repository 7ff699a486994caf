"""Workers forked from a process that has imported the libraries, which is most of a tiny job.

Each is still a new process with empty caches that runs the product's own worker. One that needs
another interpreter, or other variables at import, starts as it does for a user.

As a script, this is the command with such workers.
"""

import gc
import json
import os
import re
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from bench_backends.core.processes import process
from bench_backends.core.processes.sandbox import sandbox
from bench_backends.core.protocol import WORKER_MODULE

_ADDRESS = "WARM_WORKERS"
_LIBRARIES = [
    "torch._inductor.compile_fx",
    "diffusers.pipelines.flux.pipeline_flux",
    "diffusers.pipelines.auto_pipeline",
    "transformers.models.t5.modeling_t5",
]
_READ_AT_IMPORT = re.compile(
    r"(?!.*_CACHE_DIR$|PYTHONPATH$)"
    r"(PYTHON|(PY)?TORCH|AOT_|TRITON|DIFFUSERS|TRANSFORMERS|HF_|OMP_|MKL_|CXX)"
)
_MOST_BYTES = 2**17


@contextmanager
def server():
    """Imports nothing until a worker is wanted, and ends with its standard input."""
    with sandbox(None, [], {}, None) as box, _socket() as listener:
        listener.bind(address := str(box.folder / "socket"))
        listener.listen()
        command = [sys.executable, __file__, "serve", str(listener.fileno())]
        with (
            subprocess.Popen(
                command, env=box.env, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
            ),
            patch.dict(os.environ, {_ADDRESS: address}),
            _in_place_of_popen(),
        ):
            listener.close()  # so that a server that died refuses connections
            yield


def _in_place_of_popen():
    return patch.object(
        process, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": _start})
    )


def _socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@contextmanager
def _start(command, env, **how):
    """As much of `Popen` as `Child` uses."""
    (stdin, lifeline), (output, stdout) = os.pipe(), os.pipe()
    with _socket() as link, os.fdopen(lifeline, "wb") as fed, os.fdopen(output, "rb") as printed:
        link.connect(os.environ[_ADDRESS])
        socket.send_fds(
            link, [json.dumps([command, env, str(Path.cwd())]).encode()], [stdin, stdout]
        )
        os.close(stdin)
        os.close(stdout)

        def poll():
            if select.select([link], [], [], 0)[0]:
                return int(link.recv(_MOST_BYTES, socket.MSG_PEEK))
            return None

        if pid := int(link.recv(_MOST_BYTES)):
            yield SimpleNamespace(pid=pid, stdin=fed, stdout=printed, poll=poll)
            link.recv(_MOST_BYTES)  # it has ended
        else:
            with subprocess.Popen(command, env=env, **how) as child:
                yield child


def _serve(listener):
    def settings(variables):
        return {name: value for name, value in variables.items() if _READ_AT_IMPORT.match(name)}

    own = settings(os.environ)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as link:
            request, pipes, _, _ = socket.recv_fds(link, _MOST_BYTES, 2)
            command, env, folder = json.loads(request)
            if command[:3] != [sys.executable, "-m", WORKER_MODULE] or settings(env) != own:
                link.send(b"0")
            else:
                for name in _LIBRARIES:
                    import_module(name)
                gc.freeze()
                if not os.fork():
                    _wait_for_worker(link, pipes)
                    _work(command[2:], env, folder, *pipes)
            for pipe in pipes:
                os.close(pipe)


def _wait_for_worker(link, pipes):
    """Returns only in the worker. Its parent stays to send the exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        try:
            for pipe in pipes:
                os.close(pipe)
            link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os.setsid()
    link.send(b"%d" % os.getpid())
    link.close()


def _work(arguments, env, folder, stdin, stdout):
    for number, pipe in enumerate([stdin, stdout, stdout]):
        os.dup2(pipe, number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir, sys.argv = None, arguments
    sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
    invalidate_caches()
    import_module("torch").seed()  # or workers that forgot to seed would agree all the same
    import_module("numpy").random.seed()
    # A CPU that runs two tests seldom settles, and no test asserts a speed.
    timing = import_module(f"{WORKER_MODULE}.timing")
    timing._LONGEST_WARM_UP_S["cpu"] = timing._PACE_S["cpu"] = 0.02
    runpy.run_module(WORKER_MODULE, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        _serve(socket.socket(fileno=int(sys.argv[2])))
    else:
        with _in_place_of_popen():
            runpy.run_module("bench_backends", run_name="__main__")
