"""The planted changes by model. Each has the module whose output it changes first, or None if it has none."""

Changes = dict[str, dict[str, str | None]]

OTHER_INSTRUCTIONS = "other CPU instructions"

# The judge's factors were chosen on these two sets alone.
HARMLESS_FOR_CHOOSING: Changes = {
    "cnn": {"channels in another order": "body.1.0", "sum of parts": "pool", "loss by softmax": None},
    "transformer": {
        "keys in another order": "body.1.attend",
        "GELU by erfc": "body.1.mlp.2",
        "bias added apart": "body.1.mlp.3",
        "loss by softmax": None,
    },
}
BUGS_FOR_CHOOSING: Changes = {
    "cnn": {"leaky ReLU": "body.1.2", "sum for mean": "pool", "zero_grad in each batch": None, "softmax twice": None},
    "transformer": {
        "scale of the whole width": "body.1.attend",
        "queries and keys swapped": "body.1.attend",
        "SiLU for GELU": "body.1.mlp.2",
        "zero_grad in each batch": None,
    },
}

_HARMLESS_IN_BOTH: dict[str, str | None] = dict.fromkeys(
    ["loss written out", "fused optimizer", "two threads", "torch.compile", OTHER_INSTRUCTIONS]
)
HARMLESS: Changes = {
    "cnn": {
        "convolution as a product": "body.1.0",
        "channels in two halves": "body.1.0",
        "channels last": None,
        "mean of means": "pool",
        "product in two halves": "head",
        **_HARMLESS_IN_BOTH,
    },
    "transformer": {
        "fused attention": "body.1.attend",
        "scale before the product": "body.1.attend",
        "GELU written out": "body.1.mlp.2",
        "norm written out": "body.1.norm",
        "product in two halves": "body.1.mlp.3",
        **_HARMLESS_IN_BOTH,
    },
}
_BUGS_IN_BOTH: dict[str, str | None] = dict.fromkeys(
    ["missing zero_grad", "accumulation without the division", "decay on biases", "stray clipping"]
)
BUGS: Changes = {
    "cnn": {
        "wrong epsilon": "body.1.1",
        "other padding": "body.1.0",
        "pool drops a row": "pool",
        "wrong momentum of a norm": None,
        "stray smoothing": None,
        **_BUGS_IN_BOTH,
    },
    "transformer": {
        "wrong epsilon": "body.1.norm",
        "unbiased variance": "body.1.norm",
        "lost scale": "body.1.attend",
        "mask off by one": "body.1.attend",
        "GELU by tanh": "body.1.mlp.2",
        "detached keys": None,
        "wrong epsilon of Adam": None,
        **_BUGS_IN_BOTH,
    },
}
