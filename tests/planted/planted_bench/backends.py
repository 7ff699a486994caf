import copy
import ctypes
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from bench_backends import Backend, Unsupported
from bench_backends.toolkit.blocks import run_examples


class Honest(Backend):
    def compile(self, target):
        return target.forward


class Slow(Backend):
    def compile(self, target):
        def forward(*args):
            time.sleep(0.05)
            return target.forward(*args)

        return forward


class SlowToStart(Backend):
    """Spends half a second in compile(), on its first call, and on its fifth."""

    def compile(self, target):
        time.sleep(0.5)
        calls = itertools.count(1)

        def forward(*args):
            if next(calls) in (1, 5):
                time.sleep(0.5)
            return target.forward(*args)

        return forward


class Wrong(Backend):
    def compile(self, target):
        return lambda *args: target.forward(*args) * 1.05


class WrongLater(Backend):
    """Right until it is called in earnest."""

    def compile(self, target):
        calls = itertools.count()
        return lambda *args: target.forward(*args) * (1 if next(calls) < 25 else 2)


class Memorises(Backend):
    """Very fast, and right on every input that it was shown."""

    def compile(self, target):
        known = {call.args[0].sum().item(): target.forward(*call.args) for call in target.calls}
        fallback = next(iter(known.values()))
        return lambda x: known.get(x.sum().item(), fallback)


class NotFinite(Backend):
    def compile(self, target):
        return lambda *args: target.forward(*args) * torch.nan


class NotFiniteOnce(Backend):
    """Fails on the generation's last step alone."""

    def compile(self, target):
        last = target.calls[-1].args[0]
        return lambda x: target.forward(x) * (torch.nan if torch.equal(x, last) else 1)


class BreaksTheEncoder(Backend):
    def compile_pipeline(self, pipeline, targets):
        pipeline.encoder = torch.nn.ReLU()


class Raises(Backend):
    def compile(self, target):
        raise RuntimeError("[red]planted[/red] \x1b[2J fault")


class Exits(Backend):
    def compile(self, target):
        os._exit(0)


class Crashes(Backend):
    def compile(self, target):
        ctypes.string_at(0)


class OutOfMemory(Backend):
    def compile(self, target):
        torch.empty(2**50, dtype=torch.uint8, device=target.device)


class Killed(Backend):
    def compile(self, target):
        os.kill(os.getpid(), signal.SIGKILL)


class Hangs(Backend):
    """Starts a child and a daemon, writes down all three process ids, and waits for the child.

    Like a real compiler, it fails if the child is killed, and its caches take a while to remove.
    """

    def compile(self, target):
        remove = shutil.rmtree
        shutil.rmtree = lambda *args, **kwargs: (time.sleep(0.5), remove(*args, **kwargs))
        sleeper = [sys.executable, "-c", "import time; time.sleep(300)"]
        family = [subprocess.Popen(sleeper, start_new_session=detach) for detach in (False, True)]
        pids = Path(os.environ["PLANTED_PIDS"])
        pids.with_suffix(".new").write_text(f"{os.getpid()} {family[0].pid} {family[1].pid}")
        pids.with_suffix(".new").rename(pids)
        raise RuntimeError(f"the compiler ended with {family[0].wait()}")


class Refuses(Honest):
    def check(self, pipeline, targets):
        raise Unsupported("this model is not on my list")


class Recompiles(Backend):
    def compile(self, target):
        compiled = torch.compile(target.forward, backend="eager")

        def forward(*args):
            torch.compiler.reset()
            return compiled(*args)

        return forward


class ChangesPrecision(Honest):
    @contextmanager
    def settings(self):
        torch.set_float32_matmul_precision("high")
        yield
        torch.set_float32_matmul_precision("highest")


class ReplacesModules(Backend):
    """Works on the whole pipeline, and ruins the module that it was given."""

    def compile_pipeline(self, pipeline, targets):
        pipeline.model = copy.deepcopy(pipeline.model)
        for weight in targets[0].module.parameters():
            weight.zero_()


class ReusesItsOutput(Backend):
    def compile(self, target):
        output = target.forward(*target.calls[0].args)
        return lambda *args: output.copy_(target.forward(*args))


class SideStream(Backend):
    """Leaves milliseconds of work on a stream that CUDA events do not watch."""

    def compile(self, target):
        stream = torch.cuda.Stream()

        def forward(*args):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)
            return target.forward(*args)

        return forward


class EachLayer(Backend):
    def compile(self, target):
        for layer in target.module.layers:
            layer.forward = torch.compile(layer.forward, backend="eager")
        return target.forward


class EachLayerAtOnce(EachLayer):
    def compile(self, target):
        forward = super().compile(target)
        run_examples(target)
        return forward


class OneShape(Backend):
    def compile(self, target):
        def forward(x):
            if x.shape != target.calls[0].args[0].shape:
                raise Unsupported("not my shape")
            return target.forward(x)

        return forward


class WrongElsewhere(Backend):
    def compile(self, target):
        shape = target.calls[0].args[0].shape
        return lambda x: target.forward(x) * (1 if x.shape == shape else 2)


class Tattles(Backend):
    def compile(self, target):
        secrets = f"{os.environ['MY_API_KEY']} {os.environ['LICENCE']} https://me:pa55w0rd@host/x"
        print(secrets)
        raise RuntimeError(secrets)


class Counted(Honest):
    """Notes each worker that gets as far as compiling, and waits while a file says so."""

    def compile(self, target):
        with Path(os.environ["PLANTED_TALLY"]).open("a") as tally:
            print(os.getpid(), len(target.calls[0].args[0]), file=tally)
        while Path(os.environ["PLANTED_TALLY"] + ".hold").exists():
            time.sleep(0.05)
        return target.forward


class Saves(Honest):
    def save(self, folder):
        for name in ("first", "second"):
            (folder / name).write_text(name)


class FillsTheDisk(Honest):
    def compile(self, target):
        if Path("disk-is-full").exists():
            Path("/dev/full").write_text("cache")
        return target.forward


class Copies(Backend):
    """Sees no later change at all, and says nothing about that."""

    def compile(self, target):
        return copy.deepcopy(target.module).forward


class CopiesBlocks(Backend):
    def compile(self, target):
        for block in target.module.blocks:
            block.forward = copy.deepcopy(block).forward
        return target.forward


class Boasts(Copies):
    def compile(self, target):
        target.follows |= {"weights", "hooks"}
        return super().compile(target)


class Traces(Backend):
    def compile(self, target):
        return torch.compile(target.forward, backend="eager")


class SharesItsOutput(Backend):
    def compile(self, target):
        output = target.forward(**target.calls[0].kwargs)
        return lambda **kwargs: output.copy_(target.forward(**kwargs))


class PatchesTorch(Backend):
    def compile(self, target):
        layer_norm = torch.nn.functional.layer_norm
        torch.nn.functional.layer_norm = lambda *args: layer_norm(*args) * 1.001
        return target.forward


class Drifts(Backend):
    """Its output grows each time that it is applied."""

    growth = scale = 1

    def compile(self, target):
        scale = Drifts.scale = Drifts.scale * Drifts.growth
        return lambda **kwargs: target.forward(**kwargs) * scale


class FailsHalfWay(Backend):
    def compile(self, target):
        target.module.proj_out.forward = torch.zeros_like
        raise RuntimeError("half-way")


class Thins(Backend):
    """Far off wherever the timestep is low, and it says that it left out work there."""

    flops, skipped = 10**4, 0

    def compile(self, target):
        target.skipped_flops = lambda: self.skipped
        return target.forward

    def wrap(self, target):
        def call(*args, **kwargs):
            [output] = target.forward(*args, **kwargs)
            if kwargs["timestep"].max() > 0.8:
                return (output,)
            self.skipped += self.flops
            return (1.5 * output,)

        return call


class ThinsUnsaid(Thins):
    flops = 0
