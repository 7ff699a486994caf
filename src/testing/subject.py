"""The model that a check tries a backend on, and how to optimize and call it."""

import copy
from typing import Any

from torch import nn

from .. import optimize, restore
from ..core.planning.stacks import Stack
from ..core.registry import Registry
from .changes import small_model


class Subject:
    """Under a cache, the model runs in a small pipeline."""

    def __init__(
        self,
        backend: str | None,
        model: nn.Module | None,
        inputs: dict[str, Any] | None,
        device: str,
        options: dict[str, Any],
    ) -> None:
        self.name, self._backend, self._options = backend or "the export", backend, options
        stack = (
            Stack.named(backend, Registry()).with_options(options, "options") if backend else None
        )
        self._skips_work = bool(stack and stack.skips_work)
        self.tolerance = (stack.tolerance if stack else None) or 0.0
        if model is None and self._skips_work:
            from .denoising import small_denoiser  # diffusers takes seconds to import

            model, inputs = small_denoiser(device)
        self.model, self.inputs = small_model(device) if model is None else (model, inputs or {})

    def optimize(self, model: nn.Module) -> nn.Module:
        optimized = optimize(
            self._runner(model), self._backend, example=self.inputs, **self._options
        )
        return self._model_in(optimized)

    def restore(self, model: nn.Module) -> nn.Module:
        return self._model_in(restore(self._runner(model)))

    def call(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        return self._runner(model)(**copy.deepcopy(inputs))

    def _runner(self, model: nn.Module) -> Any:
        if not self._skips_work:
            return model
        from .denoising import SmallPipeline

        return SmallPipeline.around(model)

    def _model_in(self, runner: Any) -> nn.Module:
        model: nn.Module = runner.transformer if self._skips_work else runner
        return model
