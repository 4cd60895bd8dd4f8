"""The forward and the backward pass as operators, which tracing keeps whole, and the autograd function over them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.library import Library

from lightning_det.kernels.attention import passes
from lightning_det.kernels.attention.layouts import unexpanded

# What tracing puts in a tensor's place.
STAND_INS = (FakeTensor, FunctionalTensor)
_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seeds, float dropout, bool causal, float scale, "
    "int layout"
)


class Attention(torch.autograd.Function):
    """``seeds`` has a random word for each query and then each key of each head. Together they decide the dropout."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, seeds: Tensor | None,
        options: passes.Options,
    ) -> Tensor:  # fmt: skip
        if is_traced(query):
            results = torch.ops.lightning_det.attention.default(query, key, value, _compact(mask), seeds, *options)
        else:
            results = passes.forward(query, key, value, mask, seeds, options)
        ctx.options = options
        ctx.save_for_backward(query, key, value, mask, seeds, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, seeds, *results = ctx.saved_tensors
        of_mask = ctx.needs_input_grad[3]
        # The operator refuses a second derivative, and takes a batch of gradients one by one.
        if is_traced(query) or torch.is_grad_enabled() or not torch._C._has_storage(grad):
            summary = None if mask is None else results[2]
            grads = torch.ops.lightning_det.attention_backward.default(
                query, key, value, _compact(mask), seeds, *ctx.options, *results[:2], summary, grad, of_mask
            )
        else:
            grads = passes.backward(query, key, value, mask, seeds, ctx.options, results, grad, of_mask)
        mask_grad = grads[3].narrow(3, 0, key.size(2)).sum_to_size(mask.shape) if of_mask else None
        return grads[0], grads[1], grads[2], mask_grad, None, None


def is_traced(query: Tensor) -> bool:
    """Otherwise the dispatcher is spared, which would cost the host as much as a launch."""
    return type(query) in STAND_INS or torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _compact(mask: Tensor | None) -> Tensor | None:
    """The compiler would write a broadcast mask out in full."""
    return None if mask is None else unexpanded(mask)


@cache
def define_operators() -> Library:
    """They stay defined, since compiled code refers to them."""
    library, tags = Library("lightning_det", "FRAGMENT"), (torch.Tag.needs_exact_strides,)
    library.define(f"attention({_INPUTS}) -> Tensor[]", tags=tags)
    others = "Tensor output, Tensor statistics, Tensor? summary, Tensor grad, bool of_mask"
    library.define(f"attention_backward({_INPUTS}, {others}) -> (Tensor, Tensor, Tensor, Tensor)", tags=tags)
    for name, kernel, fake in (("attention", _forward, _results), ("attention_backward", _backward, _gradients)):
        library.impl(name, torch._disable_dynamo(kernel), "CUDA")
        torch.library.register_fake(f"lightning_det::{name}", fake, lib=library)
    torch.library.register_autograd("lightning_det::attention_backward", _refuse_second_derivative, lib=library)
    return library


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError(
        "lightning_det: fused attention has no second derivative, as in PyTorch. To differentiate twice, call it "
        "inside torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
    )


def _forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any) -> list[Tensor]:
    seeds, dropout, causal, scale, layout = others
    return passes.forward(query, key, value, mask, seeds, (dropout, causal, scale, layout))


def _backward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    seeds, dropout, causal, scale, layout, *results, grad, of_mask = others
    options = dropout, causal, scale, layout
    return _four(passes.backward(query, key, value, mask, seeds, options, results, grad, of_mask))


def _results(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any) -> list[Tensor]:
    *_, layout = others
    return passes.empty_results(query, value, mask, layout)


def _gradients(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, ...]:
    *_, layout, _output, _statistics, _summary, _grad, of_mask = others
    return _four(passes.empty_gradients(query, key, value, layout, of_mask))


def _four(grads: list[Tensor]) -> tuple[Tensor, ...]:
    """The mask's gradient is empty unless it is wanted."""
    return tuple(grads) if len(grads) == 4 else (*grads, grads[0].new_empty(0))
