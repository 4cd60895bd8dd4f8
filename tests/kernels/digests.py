"""Digests of the operators that have Triton kernels of their own. Run it to print them."""

import hashlib
import json

import torch
from torch.nn import functional as F

from lightning_det import deterministic_mode
from tests.kernels.accuracy import Draws, results


def attend(tokens, width, masked=False, dtype=torch.bfloat16, **options):
    def case(draws):
        mask = (draws.uniform(tokens, tokens) < 0.7).cuda() if masked else None
        inputs = [draws.track(draws.normal(2, 2, tokens, width).to(dtype)) for _ in range(3)]
        return F.scaled_dot_product_attention(*inputs, mask, **options).float()

    return case


def attend_in_groups(draws):
    inputs = [draws.track(draws.normal(2, heads, 300, 64).bfloat16()) for heads in (6, 2, 2)]
    return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True).float()


def in_boxes(name, *options):
    def case(draws):
        corners = draws.uniform(60, 2) * 15
        boxes = draws.given(torch.cat([torch.zeros(60, 1), corners, corners + 3 + draws.uniform(60, 2) * 9], 1))
        output = getattr(torch.ops.torchvision, name)(draws.leaf(1, 18, 20, 20), boxes, 1.0, 3, 3, *options)
        return output if isinstance(output, torch.Tensor) else output[0]

    return case


def deform(draws):
    from torchvision.ops import deform_conv2d

    return deform_conv2d(draws.leaf(2, 4, 9, 9), draws.leaf(2, 18, 7, 7), draws.leaf(3, 4, 3, 3))


def sample_with_a_spike(draws):
    factors = torch.ones(40, 40, device="cuda")
    factors[0, 0] = 2.0**40
    return F.grid_sample(draws.leaf(2, 3, 9, 9), draws.leaf(2, 40, 40, 2, times=0.5), align_corners=False) * factors


def ctc(draws):
    targets = (draws.uniform(2, 9) * 5).long().cuda() + 1
    return F.ctc_loss(draws.leaf(30, 2, 6).log_softmax(2), targets, (30, 25), (9, 6))


CASES = {
    "attention, causal": attend(300, 64, is_causal=True),
    "attention, long": attend(2048, 128, is_causal=True),
    "attention, masked with dropout": attend(300, 64, masked=True, dropout_p=0.1),
    "attention, grouped": attend_in_groups,
    "attention, wide": attend(300, 256, masked=True),
    "attention, float32": attend(300, 64, dtype=torch.float32, is_causal=True),
    "grid_sample": lambda draws: F.grid_sample(draws.leaf(2, 3, 9, 9), draws.leaf(2, 40, 40, 2), align_corners=False),
    "grid_sample, one large gradient": sample_with_a_spike,
    "ctc_loss": ctc,
    "deform_conv2d": deform,
    "roi_align": in_boxes("roi_align", 2, False),
    "roi_pool": in_boxes("roi_pool"),
    "ps_roi_align": in_boxes("ps_roi_align", 2),
    "ps_roi_pool": in_boxes("ps_roi_pool"),
}


def digests():
    import torchvision  # noqa: F401 (it defines the operators)

    found = {}
    with deterministic_mode():
        for name, case in CASES.items():
            torch.manual_seed(0)
            tensors = results(case, Draws(torch.float32))
            found[name] = hashlib.sha256(b"".join(t.float().cpu().numpy().tobytes() for t in tensors)).hexdigest()[:12]
    return found


if __name__ == "__main__":
    print(json.dumps(digests()))
