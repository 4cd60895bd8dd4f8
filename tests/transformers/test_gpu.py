import pytest
import torch
import transformers

from tests.transformers.jobs import assert_resumes
from tests.transformers.programs import WORDS, collator, masked, rows

pytestmark = pytest.mark.gpu

ON_GPU = {"use_cpu": False}


def decoder(arguments):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = transformers.LlamaConfig(vocab_size=len(WORDS), attention_dropout=0.1, **sizes)
    return masked(arguments, model=transformers.LlamaForCausalLM(settings), data_collator=collator(mlm=False))


@pytest.mark.parametrize("program", [masked, decoder])
@pytest.mark.parametrize("switch", ["bf16", "fp16", "gradient_checkpointing"])
def test_one_card(tmp_path, program, switch):
    assert_resumes(tmp_path, program, (15,), arguments=ON_GPU | {switch: True, "gradient_accumulation_steps": 2})


def in_half_precision(arguments):
    trainer = decoder(arguments)
    trainer.model.to(torch.bfloat16)
    trainer.train_dataset = rows(40, even=True)
    return trainer


def test_weights_in_bf16(tmp_path):
    assert_resumes(tmp_path, in_half_precision, (15,), arguments=ON_GPU)


@pytest.mark.parametrize(
    "sharding",
    [
        {},
        {"fsdp": True, "fsdp_config": {"version": 2}},
        {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 1}},
    ],
    ids=["ddp", "fsdp2", "fsdp1"],
)
def test_three_ranks_over_nccl(tmp_path, sharding):
    assert_resumes(tmp_path, decoder, (15,), arguments=ON_GPU | {"bf16": True} | sharding, ranks=3)
