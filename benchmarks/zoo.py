"""Public architectures from torchvision and Hugging Face, with random weights and one batch of random data each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import small_models
from benchmarks.fitting import Learner
from benchmarks.models import Job

_LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
_MIXTRAL = _LLAMA | {"hidden_size": 1024, "intermediate_size": 2048, "output_router_logits": True}


def _torchvision(name: str, **options: Any) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, **options)


def _classifier(name: str, shape: tuple[int, ...] = (128, 3, 224, 224)) -> Job:
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    learner = Learner(_torchvision(name).to(memory_format=layout), lambda net, x, y: F.cross_entropy(net(x), y))
    return learner, (torch.randn(shape).contiguous(memory_format=layout), torch.randint(400, shape[:1]))


def _detector(name: str) -> Job:
    def loss(net: nn.Module, images: Tensor, *columns: Tensor) -> Tensor:
        targets = [dict(zip(("boxes", "labels", "masks"), row, strict=False)) for row in zip(*columns, strict=True)]
        return sum(net(images.unbind(), targets).values())

    starts, sides = 300 * torch.rand(4, 6, 2), 30 + 150 * torch.rand(4, 6, 2)
    masks = [torch.randint(2, (4, 6, 512, 512), dtype=torch.uint8)] if name.startswith("mask") else []
    batch = torch.rand(4, 3, 512, 512), torch.cat([starts, starts + sides], 2), torch.randint(1, 80, (4, 6)), *masks
    return Learner(_torchvision(name, weights_backbone=None), loss), batch


def _deeplab() -> Job:
    net = _torchvision("deeplabv3_resnet50", weights_backbone=None)
    batch = torch.randn(8, 3, 512, 512), torch.randint(21, (8, 512, 512))
    return Learner(net, lambda net, images, labels: F.cross_entropy(net(images)["out"], labels)), batch


def _raft() -> Job:
    learner = Learner(_torchvision("raft_large"), lambda net, *frames: sum(flow.abs().mean() for flow in net(*frames)))
    return learner, tuple(torch.rand(2, 4, 3, 368, 496))


def _recommender() -> Job:
    net = nn.Sequential(nn.EmbeddingBag(2_000_000, 64), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1))
    learner = Learner(net, lambda net, items, clicks: F.binary_cross_entropy_with_logits(net(items), clicks))
    return learner, (torch.rand(8192, 40).pow(6).mul(2_000_000).long(), torch.rand(8192, 1).round())


def _transformer(name: str, inputs: dict[str, Tensor], **options: Any) -> Job:
    import transformers

    kind = getattr(transformers, name)
    net = kind(kind.config_class(**options))
    return Learner(net, lambda net, *batch: net(**dict(zip(inputs, batch, strict=True))).loss), tuple(inputs.values())


def _language(name: str, rows: int, length: int, padded: bool = False, **options: Any) -> Job:
    tokens = torch.randint(5, 30_000, (rows, length))
    inputs = {"input_ids": tokens, "labels": tokens}
    if padded:
        inputs["attention_mask"] = (torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1))).long()
    return _transformer(name, inputs, use_cache=False, **options)


def _llama(rows: int = 4, length: int = 2048, padded: bool = False, layers: int = 6) -> Job:
    return _language("LlamaForCausalLM", rows, length, padded, num_hidden_layers=layers, **_LLAMA)


def _lora() -> Job:
    import peft

    learner, batch = _llama()
    learner.net = peft.get_peft_model(learner.net, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.05))
    return learner, batch


def _gemma() -> Job:
    sizes = {"hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4, "num_key_value_heads": 1}
    return _language("Gemma3ForCausalLM", 2, 4096, vocab_size=32_000, num_hidden_layers=6, sliding_window=512, **sizes)


def _deberta() -> Job:
    tokens = torch.randint(5, 30_000, (16, 512))
    relative = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 6}
    inputs = {"input_ids": tokens, "labels": tokens}
    return _transformer("DebertaV2ForMaskedLM", inputs, vocab_size=30_000, **relative, **sizes)


def _experts() -> Job:
    sizes = _MIXTRAL | {"intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 4}
    return _language("MixtralForCausalLM", 4, 1024, num_hidden_layers=4, **sizes)


def _in_float32(build: Callable[..., Job], *arguments: Any, **options: Any) -> Job:
    learner, batch = build(*arguments, **options)
    learner.precision = "32-true"
    return learner, batch


def _labelled(
    name: str, field: str, shape: tuple[int, ...], classes: int, labels: tuple[int, ...], **options: Any
) -> Job:
    inputs = {field: torch.randn(16, *shape), "labels": torch.randint(1, classes, (16, *labels))}
    return _transformer(name, inputs, **options)


LARGE: dict[str, Callable[[], Job]] = {
    "ResNet-50": partial(_classifier, "resnet50"),
    "EfficientNet-B0": partial(_classifier, "efficientnet_b0"),
    "ConvNeXt-T": partial(_classifier, "convnext_tiny"),
    "Swin-T": partial(_classifier, "swin_t"),
    "ViT-B/16": partial(_classifier, "vit_b_16"),
    "R(2+1)D-18": partial(_classifier, "r2plus1d_18", (16, 3, 16, 112, 112)),
    "DeepLabV3": _deeplab,
    "SegFormer": partial(
        _labelled, "SegformerForSemanticSegmentation", "pixel_values", (3, 512, 512), 19, (512, 512), num_labels=19
    ),
    "RAFT": _raft,
    "Faster R-CNN": partial(_detector, "fasterrcnn_resnet50_fpn"),
    "Mask R-CNN": partial(_detector, "maskrcnn_resnet50_fpn"),
    "RetinaNet": partial(_detector, "retinanet_resnet50_fpn"),
    "Recommender": _recommender,
    "BERT, padded": partial(_language, "BertForMaskedLM", 32, 512, True),
    "T5, padded": partial(_language, "T5ForConditionalGeneration", 16, 512, True, decoder_start_token_id=0),
    "Llama": _llama,
    "Llama, padded": partial(_llama, padded=True),
    "Llama, 16k tokens": partial(_llama, 1, 16_384, layers=4),
    "Llama with LoRA": _lora,
    "Mixtral": partial(_language, "MixtralForCausalLM", 4, 2048, num_hidden_layers=2, **_MIXTRAL),
    "wav2vec 2.0 with CTC": partial(_labelled, "Wav2Vec2ForCTC", "input_values", (160_000,), 32, (150,), layerdrop=0.0),
    "Whisper": partial(
        _labelled, "WhisperForConditionalGeneration", "input_features", (80, 3000), 50_000, (100,), use_cache=False
    ),
}
# Short steps, float32, wide heads and many small operators.
EVERYDAY: dict[str, Callable[[], Job]] = {
    "MLP, float32": partial(_in_float32, small_models.mlp),
    "ResNet-18, float32": partial(_in_float32, _classifier, "resnet18", (128, 3, 32, 32)),
    "Hash grid, float32": partial(_in_float32, small_models.hash_grid),
    "GIN, float32": partial(_in_float32, small_models.gin),
    "GPT-2, float32": partial(_in_float32, _language, "GPT2LMHeadModel", 4, 1024, n_layer=4),
    "Gemma 3": _gemma,
    "DeBERTa": _deberta,
    "32 experts": _experts,
    "DenseNet-121": partial(_classifier, "densenet121", (64, 3, 224, 224)),
}
MODELS = LARGE | EVERYDAY


def build(name: str) -> Job:
    """On the GPU, where drawing the weights takes no time."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        learner, batch = MODELS[name]()
    return learner.cuda().train(), batch
