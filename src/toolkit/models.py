"""Look at live models and their calls, with the same helpers as the harness."""

from ..core.models.adapters import is_adapter, is_merged_adapter, tensor_scales, without_adapter
from ..core.models.architecture import attributes_of, digest, forward_parameters
from ..core.models.call_lock import CallLock
from ..core.models.capture import is_observer, is_replaced, observing, replaced
from ..core.models.code_watch import CodeWatch, sites_of
from ..core.models.evidence import LayerCounter
from ..core.models.memory import bytes_of, free_bytes
from ..core.models.offloading import (
    accelerate_hooks,
    anchor_forwards,
    is_group_offloaded,
    offloading_device,
)
from ..core.models.precision import autocast_dtype
from ..core.models.snapshot import Snapshot, is_within
from ..core.models.tensors import (
    copied,
    in_mode_of,
    map_tensors,
    merged,
    named_leaves,
    shapes_in,
    tensors_in,
    weights_in,
)
from ..core.models.torch_private import (
    attention_backend_of_process,
    forward_hooks,
    global_forward_hooks,
    is_compiled,
    original_module,
    own_tensors,
    plain_tensors,
    write_counts,
)
from ..core.models.variables import temporary_variables

__all__ = [
    "CallLock",
    "CodeWatch",
    "LayerCounter",
    "Snapshot",
    "accelerate_hooks",
    "anchor_forwards",
    "attention_backend_of_process",
    "attributes_of",
    "autocast_dtype",
    "bytes_of",
    "copied",
    "digest",
    "forward_hooks",
    "forward_parameters",
    "free_bytes",
    "global_forward_hooks",
    "in_mode_of",
    "is_adapter",
    "is_compiled",
    "is_group_offloaded",
    "is_merged_adapter",
    "is_observer",
    "is_replaced",
    "is_within",
    "map_tensors",
    "merged",
    "named_leaves",
    "observing",
    "offloading_device",
    "original_module",
    "own_tensors",
    "plain_tensors",
    "replaced",
    "shapes_in",
    "sites_of",
    "temporary_variables",
    "tensor_scales",
    "tensors_in",
    "weights_in",
    "without_adapter",
    "write_counts",
]
