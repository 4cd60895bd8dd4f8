"""Small programs for the Trainer. Each takes the arguments, and builds a trainer whose epochs have 10 steps."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    BertConfig,
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

WORDS = ["<pad>", "<mask>", "<unk>", "<eos>", *(f"w{number}" for number in range(60))]


def rows(count=40, *, even=False):
    dice = random.Random(count)
    lengths = [12 if even else dice.randint(6, 12) for _ in range(count)]
    return [{"input_ids": [dice.randrange(4, len(WORDS)) for _ in range(length)]} for length in lengths]


def texts(count=40):
    return [" ".join(WORDS[token] for token in row["input_ids"]) for row in rows(count)]


def tokenizer():
    raw = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    raw.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "mask", "unk", "eos")}
    return PreTrainedTokenizerFast(tokenizer_object=raw, model_input_names=["input_ids", "attention_mask"], **special)


def bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return BertForMaskedLM(BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, **sizes))


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 48}
    return GPT2LMHeadModel(GPT2Config(vocab_size=len(WORDS), bos_token_id=3, eos_token_id=3, pad_token_id=0, **sizes))


def collator(**options):
    return DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5, **options)


def masked(arguments, kind=Trainer, **parts):
    """BERT with dropout, and a collator that draws."""
    settings = TrainingArguments(**arguments)
    usual = {"data_collator": collator(), "train_dataset": rows(40 * settings.world_size), "eval_dataset": rows(8)}
    model = {} if "model_init" in parts else {"model": bert()}
    return kind(args=settings, **model | usual | parts)


class Shuffled(torch.utils.data.IterableDataset):
    """A stream without a length, which shuffles with Python's global generator."""

    def __init__(self, count=40):
        self.rows = rows(count, even=True)

    def __iter__(self):
        return iter(random.sample(self.rows, len(self.rows)))
