import signal

import datasets
import peft
import pytest
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from tests.transformers.jobs import assert_resumes, run
from tests.transformers.programs import gpt2, texts, tokenizer

pytestmark = pytest.mark.libraries


def supervised(arguments):
    data = datasets.Dataset.from_dict({"text": texts(70 if arguments.get("packing") else 40)})
    return SFTTrainer(
        gpt2(),
        SFTConfig(**arguments, bf16=False, max_length=16),
        train_dataset=data,
        eval_dataset=data.select(range(8)),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(lora_dropout=0.1, task_type="CAUSAL_LM"),
    )


def preferring(arguments):
    prompts = texts()
    data = datasets.Dataset.from_dict({"prompt": prompts, "chosen": [" w1 w2"] * 40, "rejected": [" w3"] * 40})
    settings = DPOConfig(**arguments, bf16=False)
    parts = {"train_dataset": data, "eval_dataset": data.select(range(4)), "processing_class": tokenizer()}
    return DPOTrainer(gpt2(), gpt2(), settings, **parts)


def length(completions, **_):
    return [len(completion) for completion in completions]


def reinforcing(arguments):
    settings = GRPOConfig(**arguments | {"eval_strategy": "no"}, bf16=False, num_generations=2, max_completion_length=4)
    data = datasets.Dataset.from_dict({"prompt": texts(20)})
    return GRPOTrainer(gpt2(), length, settings, train_dataset=data, processing_class=tokenizer())


@pytest.mark.parametrize("arguments", [{}, {"packing": True, "packing_strategy": "wrapped"}], ids=["lora", "packing"])
def test_sft(tmp_path, arguments):
    assert_resumes(tmp_path, supervised, arguments=arguments)


def test_dpo(tmp_path):
    assert_resumes(tmp_path, preferring)


def test_grpo_is_exact_between_two_generations(tmp_path):
    assert_resumes(tmp_path, reinforcing)


def test_grpo_names_the_completions_that_it_lost(tmp_path):
    arguments = {"num_iterations": 2}
    run(reinforcing, tmp_path, arguments, signal_at=(signal.SIGKILL, 12))
    resumed = run(reinforcing, tmp_path, arguments, resume=5)
    assert resumed.report.lost == ["trainer._buffered_inputs"]
    assert "trainer._buffered_inputs" in str(resumed.error)


def test_grpo_is_exact_with_its_completions_tracked(tmp_path):
    options = {"track": ["trainer._buffered_inputs"]}
    assert_resumes(tmp_path, reinforcing, (5,), arguments={"num_iterations": 2}, options=options)
