"""Run a graph on torch's own tensors, with the providers that were asked for and no other."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from bench_backends import Unsupported

from . import OnnxRuntimeOptions
from .graph import Graph

Providers = Mapping[str, Mapping[str, Any]]
"""Each one's options, in the order of preference."""

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
_REFUSALS = (errors.Fail, errors.InvalidGraph, errors.NotImplemented)


def choose_providers(
    options: OnnxRuntimeOptions, device: torch.device, graphs: Sequence[Graph] = ()
) -> Providers:
    names = options.providers or [_CUDA if device.type == "cuda" else _CPU]
    available = ort.get_available_providers()
    if missing := [name for name in names if name not in available]:
        raise Unsupported(
            f"this build of ONNX Runtime has no {missing[0]}, only {', '.join(available)}"
        )
    if unused := [name for name in options.provider_options if name not in names]:
        raise Unsupported(f"provider_options has {unused[0]}, which is not among the providers")
    if device.type == "cuda" and not {_CUDA, _TENSORRT}.intersection(names):
        raise Unsupported(
            f"{' and '.join(names)} cannot read tensors on {device}; "
            f"list {_CUDA}, or move the model to the CPU"
        )
    card = {"device_id": device.index or 0}
    # ONNX Runtime would use TF32 where eager does not. Yet without it, even a convolution in
    # 16 bits gets no tensor cores, so it stays on where it has nothing to round.
    may_round = torch.get_float32_matmul_precision() != "highest"
    use_tf32 = may_round or all(graph.multiplies_in_16_bits for graph in graphs)
    as_torch = {_CUDA: card | {"use_tf32": int(use_tf32)}, _TENSORRT: card}
    return {name: as_torch.get(name, {}) | options.provider_options.get(name, {}) for name in names}


class Session:
    def __init__(self, graph: Graph, weights: Sequence[torch.Tensor], providers: Providers) -> None:
        self._output = graph.output
        self._slots = graph.output.slots
        self._input_names = [value.name for value in graph.model.graph.inputs[len(weights) :]]
        self._output_names = [value.name for value in graph.model.graph.outputs]
        with tempfile.TemporaryDirectory(prefix="onnxruntime-") as folder:
            file = Path(folder, "model.onnx")
            # In a file of their own, since a protobuf holds at most 2 GB.
            ir.save(_with_weights(graph.model, weights), file, external_data="weights")
            self._session = _start(file, providers)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        inputs = [tensor.contiguous() for tensor in tensors]
        outputs = [torch.empty(s.shape, dtype=s.dtype, device=s.device) for s in self._slots]
        binding = self._session.io_binding()
        for name, tensor in zip(self._input_names, inputs, strict=True):
            binding.bind_input(name, *_described(tensor))
        for name, tensor in zip(self._output_names, outputs, strict=True):
            if tensor.numel():  # an empty one has no address
                binding.bind_output(name, *_described(tensor))
        # ONNX Runtime has a stream of its own, and waits for it before it returns.
        for device in {tensor.device for tensor in (*inputs, *outputs) if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        if any(tensor.numel() for tensor in outputs):
            self._session.run_with_iobinding(binding)
        return self._output.filled(outputs)


def _with_weights(model: ir.Model, weights: Sequence[torch.Tensor]) -> ir.Model:
    """As constants, which a provider can fold and pack."""
    model = model.clone()
    for weight in weights:
        value = model.graph.inputs.pop(0)
        if value.uses():  # a decoder's module holds the encoder too
            value.const_value = TorchTensor(weight.detach(), name=value.name)
            model.graph.register_initializer(value)
    return model


def _start(file: Path, providers: Providers) -> Any:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would spin between calls, and slow down the rest of the pipeline.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    if _CPU not in providers:
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        session = _open(file, settings, providers)
    except _REFUSALS as error:
        cause = _need_for_the_cpu(file, providers) or error
        raise Unsupported(f"{' and '.join(providers)} cannot run this graph: {cause}") from error
    if missing := [name for name in providers if name not in session.get_providers()]:
        raise Unsupported(f"{missing[0]} did not start; ONNX Runtime's log says why")
    return session


def _need_for_the_cpu(file: Path, providers: Providers) -> str | None:
    """ONNX Runtime's own refusal names no operator."""
    if _CPU in providers:
        return None
    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = _open(file, settings, providers)
    except _REFUSALS:
        return None
    parts = session.get_provider_graph_assignment_info()
    operators = {
        node.op_type for part in parts if part.ep_name == _CPU for node in part.get_nodes()
    }
    return (
        f"it needs {_CPU} among the providers, for {', '.join(sorted(operators))}"
        if operators
        else None
    )


def _open(file: Path, settings: Any, providers: Providers) -> Any:
    listed = [(name, dict(options)) for name, options in providers.items()]
    return ort.InferenceSession(file, settings, listed, enable_fallback=False)


def _described(tensor: torch.Tensor) -> tuple[str, int, int, tuple[int, ...], int]:
    device, element_type = tensor.device, int(from_torch_dtype(tensor.dtype))
    return device.type, device.index or 0, element_type, tuple(tensor.shape), tensor.data_ptr()
