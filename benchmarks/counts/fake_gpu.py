"""A GPU whose tensors have shapes, types and strides, and no values. Tensors on the CPU stay real.

An operation on mixed devices raises, as on a real one. Whatever the host reads is 0, and is noted as a wait.
"""

import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.nn.attention.flex_attention import AuxOutput
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.counts.cards import H100, Card
from benchmarks.counts.tally import Memory, Tally
from trainers.kernels import compiling
from trainers.kernels.linear import is_ampere

GPU = torch.device("cuda", 0)
# Single kernels on a GPU, which a CPU build would spell out in many steps.
_KEPT_WHOLE = ("_fused_rms_norm", "silu_backward")
# The compiled functions that become more than one kernel.
KERNELS = {"_norm_to_weight": 2, "_rotated": 2}
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_NOT_THE_CALLER = (str(Path(torch.__file__).parent), __file__)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _faked(function: Any, args: Any, options: dict[str, Any]) -> Any:
    """Call an operation on fake tensors. The fake forms of a few fail where the real ones work."""
    if function is torch.ops.aten.addmm.dtype_out:  # in torch 2.11
        return options["out"].add_(args[1] @ args[2])
    if function is torch.ops.aten._grouped_mm.default:  # it takes only bf16
        return function(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **options).to(args[0].dtype)
    if function is torch.ops.aten._efficient_attention_backward.default:  # it lacks an argument
        return *map(torch.empty_like, args[1:4]), None
    return function(*args, **options)


class FakeGpu(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tally, self.memory = Tally(), Memory()
        self.compiled: list[tuple[compiling.Step, tuple[Any, ...]]] = []  # each with its first signature
        self._counting = True
        self.become(H100)

    def become(self, card: Card) -> None:
        """Be that card from here on. A model must be loaded anew for it."""
        self.card = card
        is_ampere.cache_clear()

    def restart(self) -> None:
        """Count from here on."""
        self.tally, self.memory.peak = Tally(), self.memory.now

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = kwargs or {}, function.overloadpacket.__name__
        if function.namespace == "prim":
            return function(*args, **options)
        inputs = _tensors((args, {key: value for key, value in options.items() if key != "out"}))
        target = options.get("device")
        if not any(isinstance(part, FakeTensor) for part in inputs) and getattr(target, "type", "") != "cuda":
            with unset_fake_temporarily():
                return function(*args, **options)
        if name in ("_local_scalar_dense", "equal") or (name == "_to_copy" and getattr(target, "type", "") == "cpu"):
            return self._read(name, args[0], options.get("dtype") or args[0].dtype)
        if name == "_fused_adamw_":  # it has no fake form, and the optimizer's own kernel is not counted
            return None
        self._note_blocking_copy(name, args, options)
        result = _faked(function, args, options)
        outputs = _tensors(result)
        self.card.require_support(name, inputs, outputs)
        if self.card.reads_offsets(name, inputs):
            self.tally.waits.append("a read in grouped_mm")
        if self._counting and not function.is_view and (outputs or name.startswith("_foreach")):
            self._count(name, inputs, outputs)
        return result

    def _count(self, name: str, inputs: list[Tensor], outputs: list[Tensor], kernels: int = 1) -> None:
        self.tally.add(name, inputs, outputs, kernels)
        for output in outputs:
            self.memory.hold(output)

    def _read(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Any:
        self._wait("a read")
        with unset_fake_temporarily():
            zeros = torch.zeros(tensor.shape, dtype=dtype)
            return zeros if name == "_to_copy" else name == "equal" or zeros.item()

    def _note_blocking_copy(self, name: str, args: Any, options: dict[str, Any]) -> None:
        if name == "_to_copy":
            blocks = args[0].is_cpu and args[0].numel() > 0 and not options.get("non_blocking")
        elif name == "copy_":
            blocks = args[0].device != args[1].device and not any(args[2:])
        else:
            blocks = name in _INDEXING and any(part.is_cpu for part in _tensors(args[1:]))
        if blocks:
            self._wait("a blocking copy")

    def _wait(self, why: str) -> None:
        caller = next(at for at in reversed(traceback.extract_stack()) if not at.filename.startswith(_NOT_THE_CALLER))
        self.tally.waits.append(f"{why} in {caller.name} of {Path(caller.filename).name}")

    def compile(self, step: compiling.Step, signature: tuple[Any, ...]) -> "_Kernel":
        self.compiled.append((step, signature))
        return _Kernel(self.run_as_one, step)

    @torch.no_grad()
    def run_as_one(self, step: compiling.Step, *args: Any) -> Any:
        """The function runs as written, and counts as reading and writing once."""
        self._counting = False
        try:
            result = step(*args)
        finally:
            self._counting = True
        self._count(f"compiled {step.__name__}", _tensors(args), _tensors(result), KERNELS.get(step.__name__, 1))
        return result

    def walk_trees(self, plan: Any, backward: bool, *tensors: Tensor) -> None:
        """Stands in for the delta rule's Triton kernel, which works in place."""
        self._count("walk_trees", list(tensors), [])


class _Kernel(partial[Any]):
    """Stands in for a compiled function."""

    def suits(self, signature: tuple[Any, ...]) -> bool:
        return True


def place(model: nn.Module) -> None:
    """Give an empty model fake weights on the GPU. Tied ones stay tied."""
    placed: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            if weight not in placed:
                placed[weight] = nn.Parameter(torch.empty_like(weight, device=GPU), weight.requires_grad)
            setattr(module, name, placed[weight])
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device=GPU))


def _efficient_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> tuple[Tensor, AuxOutput]:
    output, totals, *_ = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)
    return output, AuxOutput(lse=totals)


@contextmanager
def fake_gpu() -> Iterator[FakeGpu]:
    """A block in which `GPU` exists. It starts as an H100."""
    gpu = FakeGpu()
    replaced = {
        "trainers.kernels.compiling.Kernel": gpu.compile,
        "trainers.kernels.compiling._kernels": defaultdict(list),
        "trainers.kernels.compiling._variant": cache(compiling._variant.__wrapped__),
        "trainers.kernels.batched_delta.walk_trees": gpu.walk_trees,
        "trainers.kernels.flex._kernel": lambda scale, softcap: _flex_attention,
        "torch.Tensor.pin_memory": lambda tensor: tensor,
        "torch.cuda.get_device_properties": lambda device=None: gpu.card,
        "torch.cuda.is_bf16_supported": lambda *args, **options: True,
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "torch._subclasses.fake_tensor.FakeTensor.tolist": lambda tensor: tensor.cpu().tolist(),
        "torch.utils._foreach_utils._foreach_supported_types": [Tensor, nn.Parameter, FakeTensor],
        # transformers would otherwise skip the checks that read a value, as it does while it is being traced.
        "transformers.utils.import_utils.is_fake_tensor": lambda tensor: False,
    }
    with ExitStack() as stack:
        kernels = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name in _KEPT_WHOLE:
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CUDA"):
                kernels.impl(name, lambda *args: NotImplemented, "CUDA")  # fake tensors never reach it
        # A CUDA build would ask the driver which kernel to take.
        kernels.impl("scaled_dot_product_attention", _efficient_attention, "AutogradCUDA")
        for name, replacement in replaced.items():
            stack.enter_context(patch(name, replacement))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Accessing the data pointer")  # as a fake layer is copied
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield stack.enter_context(gpu)
