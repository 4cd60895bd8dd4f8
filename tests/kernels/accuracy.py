"""The standard for a kernel with arithmetic of its own: close to float64, and the same bits beside other work."""

import torch

from lightning_det import deterministic_mode


class Draws:
    """The same numbers on every call, rounded to `dtype` even where they are held as float64."""

    def __init__(self, dtype, held_as=None, device="cuda"):
        self.dtype, self.held_as, self.device = dtype, held_as or dtype, device
        self.generator = torch.Generator().manual_seed(0)
        self.leaves = []

    def given(self, values):
        return values.to(self.dtype).to(self.device, self.held_as)

    def normal(self, *shape, times=1.0):
        return self.given(torch.randn(shape, generator=self.generator) * times)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator)

    def leaf(self, *shape, times=1.0):
        return self.track(self.normal(*shape, times=times))

    def track(self, tensor):
        self.leaves.append(tensor.requires_grad_())
        return tensor


def results(case, draws):
    """The output, and each leaf's gradient."""
    output = case(draws)
    return [output.detach(), *torch.autograd.grad(output, draws.leaves, draws.normal(*output.shape))]


def errors(found, exact):
    pairs = zip(found, exact, strict=True)
    return [float((got.double() - want).norm() / want.norm().clamp(min=1e-3)) for got, want in pairs]


def beside_other_work(function):
    with torch.cuda.stream(torch.cuda.Stream()):
        matrix = torch.ones(2048, 2048, device="cuda")
        for _ in range(30):
            matrix @ matrix
    return function()


def assert_meets_the_standard(case, dtype):
    """At most twice PyTorch's own error. Where that happens to be tiny, one rounding is allowed."""
    exact = results(case, Draws(dtype, torch.float64))
    allowed = [max(2 * error, torch.finfo(dtype).eps) for error in errors(results(case, Draws(dtype)), exact)]
    with deterministic_mode(fill_uninitialized_memory=True):
        found = results(case, Draws(dtype))
        again = beside_other_work(lambda: results(case, Draws(dtype)))
    ours = errors(found, exact)
    assert all(error <= most for error, most in zip(ours, allowed, strict=True)), f"errors {ours}, allowed {allowed}"
    assert all(got.dtype == dtype for got in found)
    assert all(map(torch.equal, found, again))
