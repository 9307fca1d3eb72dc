"""Finding what a replay could not repeat: reads of values on the host, and shapes that depend on values."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.compat.dispatch import Schema, caller, decomposed, extra_kernels, schema_of
from orchestrator.compat.lookup import private
from orchestrator.watch import bytecode, recording, trust
from orchestrator.watch.patches import Patches

_UNTAGGED = ("_pack_padded_sequence", "_nested_tensor_from_mask", "_nested_tensor_from_mask_left_aligned")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index")
_RESIZING = ("resize_", "resize_as_", "set_")
_MASKS = "indexes with a boolean mask, whose size depends on its values; multiply by the mask, or use torch.where"
_VALUE_SHAPED = "whose result's shape depends on values"
CATCHES = (
    "catches an error of {}, which depends on values; catch it outside the step, or use a form such as cholesky_ex"
)
_MAY_FAIL = ("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "cholesky", "multinomial")
_ATEN = torch.ops.aten
# These are made of other operators, which they choose by reading one of their tensors directly.
READS_UNSEEN = {_ATEN.tensor_split.tensor_indices_or_sections, _ATEN.ctc_loss.Tensor}
READS_UNSEEN |= {getattr(_ATEN, name).data for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
READS_UNSEEN |= {private("torch:ops.aten._pad_packed_sequence.default")}
READS = "reads a tensor's value on the host"
# By the module that reads.
_REMEDIES = {
    "torch.distributions": "pass validate_args=False to the distribution",
    "torch.amp": "use bfloat16, which needs no GradScaler",
    "transformers.masking_utils": "pass the model a 4D attention_mask, as docs/recipes.md shows",
}


def _remedy() -> str:
    modules = map(trust.module_of, trust.frames_of_step(caller(1)))
    found = (remedy for module in modules for name, remedy in _REMEDIES.items() if module.startswith(name))
    return next(found, "return the tensor and read it outside, or choose with torch.where")


def is_about_values(refusal: str) -> bool:
    return refusal.startswith((READS, _MASKS.partition("; ")[0])) or _VALUE_SHAPED in refusal


def reads_argument(operator: Any) -> str:
    return f"{READS} (the sizes that {schema_of(operator).name} is given); pad to fixed sizes, or pass Python numbers"


def _refusing_operator(operator: Any, *args: Any, **kwargs: Any) -> Any:
    recording.refuse(reads_argument(operator))
    return decomposed(operator, *args, **kwargs)


def is_torchs_own_check() -> bool:
    """An optimiser reads its count of steps, and a distribution checks its arguments. Neither steers the caller."""
    modules = map(trust.module_of, trust.frames_of_step(caller(1)))
    return (
        any(module.startswith(("torch.optim", "torch.distributions")) for module in modules) and not would_be_caught()
    )


def would_be_caught() -> bool:
    frames = trust.frames_of_step(caller(1))
    return any(trust.author_of(frame) is trust.Author.FOREIGN and bytecode.catches(frame) for frame in frames)


def is_kept_whole(schema: Schema, args: Any) -> bool:
    """On a CPU, `one_hot` reads its labels to check them. As one operator, it checks them at each replay too."""
    return schema.name == "one_hot" and args[0].is_cpu


def why_not_replayable(operator: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Why this operator cannot be replayed, worded to follow 'it'."""
    name = schema.name
    if schema.namespace.lstrip("_").startswith("c10d"):
        return f"communicates with other processes ({name})"
    if name == "set_" and not args[0].numel() and len(args) > 1:  # a way to make a view, which cuDNN's layers use
        return None
    if name in _RESIZING:
        return f"gives a tensor another size or storage ({name})"
    if torch.Tag.data_dependent_output in operator.tags or name == "is_nonzero":
        return f"{READS}, as .item(), float() or an `if` on a tensor does; {_remedy()}"
    takes_indices = any(one.dtype == torch.int64 for one in trees.tensors(args[1:]))
    if (name in _MAY_FAIL or takes_indices or name == "one_hot") and would_be_caught():
        return CATCHES.format(name)
    if name == "one_hot":
        return None if len(args) > 1 and args[1] != -1 else "calls one_hot without num_classes; give that"
    if name in _INDEXING:
        masks = [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
        fills = name != "index" and len(args) > 2 and args[2].numel() == 1 and len(args[1]) == 1
        return _MASKS if masks and not fills else None
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return None
    if torch.Tag.dynamic_output_shape in operator.tags or name in _UNTAGGED:
        return f"calls {name}, {_VALUE_SHAPED}; use a mask of fixed shape"
    return None


def _refusing(original: Callable[..., Any], name: str, reads: Callable[..., bool]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)  # first, as torch also tries these just to see whether they work
        if (listener := recording.active()) is not None and reads(caller(1), *args):
            listener.refuse(f"{READS} ({name}); {_remedy()}")
        return result

    return method


def _always(*_: Any) -> bool:
    return True


def _from_outside(frame: FrameType, *_: Any) -> bool:
    """An address goes to a kernel that the recorder cannot see. Torch and this package only compare addresses."""
    return trust.author_of(frame) is trust.Author.FOREIGN


def _from_tensors(_: FrameType, data: Any = None, *__: Any) -> bool:
    return isinstance(data, list | tuple) and bool(trees.tensors(data))


def intercepted(patches: Patches) -> AbstractContextManager[None]:
    """These read a CPU tensor without any operator, so they are replaced while a call is being recorded."""
    methods = dict.fromkeys(("tolist", "numpy", "__dlpack__", "__repr__", "apply_"), _always)
    methods |= dict.fromkeys(("__float__", "__index__"), _always)  # as every constructor reads tensors in a list
    for name, reads in (methods | {"data_ptr": _from_outside}).items():
        patches.replace(Tensor, name, _refusing(getattr(Tensor, name), name, reads))
    for name in ("tensor", "as_tensor"):
        patches.replace(torch, name, _refusing(getattr(torch, name), f"torch.{name} of tensors", _from_tensors))
    # With a kernel of its own, an operator reaches the recorder whole.
    kernels = [(_ATEN.one_hot.default, "CPU", partial(decomposed, _ATEN.one_hot.default))]
    for key in ("AutogradCPU", "AutogradCUDA"):
        kernels += [(operator, key, partial(_refusing_operator, operator)) for operator in READS_UNSEEN]
    return extra_kernels(kernels)
