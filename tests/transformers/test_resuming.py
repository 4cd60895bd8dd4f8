"""Programs that are killed, and must resume as the same run."""

import random
from functools import partial

import datasets
import peft
import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback, Seq2SeqTrainer, T5ForConditionalGeneration, TrainerCallback

from tests.transformers.jobs import assert_resumes, run
from tests.transformers.programs import WORDS, Shuffled, bert, collator, masked, rows, tokenizer

pytestmark = pytest.mark.libraries

BY_EPOCH = {"max_steps": -1, "num_train_epochs": 3, "save_strategy": "epoch", "eval_strategy": "epoch"}
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "eval_steps": 5}


def test_the_trainer_alone_resumes_as_another_run(tmp_path):
    whole = run(masked, tmp_path, options=None)
    assert run(masked, tmp_path, options=None, resume=5).weights != whole.weights


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"dataloader_num_workers": 2},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        {"train_sampling_strategy": "group_by_length"},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "eval_on_start": True},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}, **BEST},
        {"neftune_noise_alpha": 5, "optim": "adafactor", "torch_empty_cache_steps": 7},
        BY_EPOCH,
        BY_EPOCH | {"save_strategy": "steps", "restore_callback_states_from_checkpoint": True},
    ],
    ids=lambda arguments: next(iter(arguments), "plain"),
)
def test_arguments(tmp_path, arguments):
    assert_resumes(tmp_path, masked, (10,) if arguments is BY_EPOCH else (10, 15), arguments=arguments)


def test_a_short_last_window(tmp_path):
    arguments = {"gradient_accumulation_steps": 3, "save_steps": 2}  # an epoch's 10 batches make 4 steps
    assert_resumes(tmp_path, masked, (6, 8), arguments=arguments)


def hugging_face_stream(arguments):
    stream = datasets.Dataset.from_list(rows(120, even=True)).to_iterable_dataset(4)
    return masked(arguments, train_dataset=stream.shuffle(seed=0, buffer_size=8).take(40))


def own_stream(arguments):
    return masked(arguments, train_dataset=Shuffled())


@pytest.mark.parametrize("program", [hugging_face_stream, own_stream])
@pytest.mark.parametrize("arguments", [{}, {"dataloader_num_workers": 1, "gradient_accumulation_steps": 3}], ids=len)
def test_streams(tmp_path, program, arguments):
    assert_resumes(tmp_path, program, (10, 15), arguments=arguments)


def stopping_early(arguments):
    return masked(arguments, callbacks=[EarlyStoppingCallback(3, early_stopping_threshold=10)])


def test_early_stopping_keeps_its_patience(tmp_path):
    arguments = BEST | {"max_steps": 40, "save_total_limit": 3}
    assert assert_resumes(tmp_path, stopping_early, (10,), killed_at=17, arguments=arguments).steps == 20


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    arguments = BEST | {"max_steps": 40}
    whole = run(stopping_early, tmp_path, arguments)
    again = run(stopping_early, tmp_path, arguments, resume=True)
    assert (again.steps, again.weights, again.report.status) == (20, whole.weights, "restored")


def test_a_finished_run_takes_no_further_step(tmp_path):
    whole = run(masked, tmp_path)
    again = run(masked, tmp_path, resume=True)
    assert (again.steps, again.weights, again.report.status, again.warnings) == (24, whole.weights, "restored", [])


@pytest.mark.parametrize("saves", ["steps", "epoch"])
def test_a_run_that_is_given_more_steps_is_the_longer_run(tmp_path, saves):
    arguments = {"lr_scheduler_type": "constant", "save_strategy": saves}
    longer = run(masked, tmp_path / "longer", arguments)
    run(masked, tmp_path, arguments | {"max_steps": 14})
    for resume, status in [(14, "restored"), (10, "verified")]:
        extended = run(masked, tmp_path, arguments, resume=resume)
        assert (extended.weights, extended.report.status, extended.warnings) == (longer.weights, status, [])


def with_lora(arguments):
    settings = peft.LoraConfig(target_modules=["query", "value"], lora_dropout=0.1)
    return masked(arguments | {"label_names": ["labels"]}, model=peft.get_peft_model(bert(), settings))


def translating(arguments):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes))
    model.generation_config.update(do_sample=True, max_length=6)
    pairs = [row | {"labels": row["input_ids"][::-1]} for row in rows()]
    return Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(**arguments | {"eval_steps": 7}, predict_with_generate=True),
        transformers.DataCollatorForSeq2Seq(tokenizer(), model),
        pairs,
        {"short": pairs[:4], "long": pairs[4:12]},
        processing_class=tokenizer(),
        compute_metrics=lambda prediction: {"mean_token": prediction.predictions.mean()},
    )


def with_seeded_collator(arguments):
    """It makes a generator on first use, which the evaluations use too."""
    return masked(arguments, data_collator=collator(seed=7))


class Cropped(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = rows(count)
        self.dice = random.Random(count)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index]["input_ids"][self.dice.randrange(4) :]}


def with_private_generators(arguments):
    return masked(arguments, train_dataset=Cropped(40), eval_dataset=Cropped(8))


class Averaging(transformers.Trainer):
    """Its loss depends on numbers and on a generator of its own."""

    def __init__(self, **parts):
        super().__init__(**parts)
        self.kept = [1.0]
        self.dice = random.Random(0)

    def compute_loss(self, model, inputs, **options):
        if not model.training:
            return super().compute_loss(model, inputs, **options)
        loss = super().compute_loss(model, inputs, **options)
        self.kept.append(0.9 * self.kept[-1] + 0.1 * loss.item())
        return loss / self.kept[-1] * self.dice.random()


class Counts(TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer
        trainer.kept = self.counts = dict.fromkeys(["epochs", "saves", "ends", "losses"], 0)

    def on_epoch_begin(self, *_, **__):
        self.counts["epochs"] += 1

    def on_epoch_end(self, *_, **__):
        self.counts["ends"] += 1

    def on_save(self, *_, **__):
        self.counts["saves"] += 1

    def on_log(self, *_, logs, **__):
        self.counts["losses"] += logs.get("loss", 0)


class MasksMore(TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **_):
        self.collator.mlm_probability = 0.3 + state.global_step / 40


class EndsEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 5


def with_counts(arguments):
    trainer = masked(arguments)
    trainer.add_callback(Counts(trainer))
    return trainer


def with_curriculum(arguments):
    trainer = masked(arguments, callbacks=[callback := MasksMore()])
    callback.collator = trainer.data_collator
    return trainer


def with_short_epoch(arguments):
    return masked(arguments | {"max_steps": 30}, callbacks=[EndsEpochs()])


class DrawsAtSaves(TrainerCallback):
    def on_save(self, *_, **__):
        torch.rand(3)


class DecaysEachEpoch(TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, optimizer, **_):
        optimizer.param_groups[0]["eps"] *= 2
        next(model.parameters()).data.mul_(0.9 - state.epoch / 10)


def with_callback(kind, arguments):
    return masked(arguments, callbacks=[kind()])


def with_streamed_evaluation(arguments):
    return masked(arguments, data_collator=collator(seed=7), eval_dataset=Shuffled(8))


def with_seeded_collator_over_a_stream(arguments):
    return masked(arguments, data_collator=collator(seed=7), train_dataset=Shuffled(16))


class TrainsAScale(transformers.Trainer):
    """The scale lies outside the model, so the Trainer never clears its gradient."""

    def create_optimizer(self, *_):
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.optimizer = torch.optim.SGD([*self.model.parameters(), self.scale], 0.01)
        return self.optimizer

    def training_step(self, *arguments):
        self.scale.square().backward()
        self.kept = self.scale.item()
        return super().training_step(*arguments)


class SameCropsInEachEvaluation(transformers.Trainer):
    def get_eval_dataloader(self, _=None):
        return super().get_eval_dataloader(Cropped(8))


class OwnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 4, shuffle=True, collate_fn=self.data_collator)


def with_stateful_loaders(arguments):
    trainer = masked(arguments)
    trainer.accelerator.dataloader_config.use_stateful_dataloader = True
    return trainer


@pytest.mark.parametrize(
    "program",
    [
        with_lora,
        with_stateful_loaders,
        translating,
        with_seeded_collator,
        with_private_generators,
        with_streamed_evaluation,
        with_seeded_collator_over_a_stream,
        pytest.param(partial(with_callback, DrawsAtSaves), id="draws at saves"),
        pytest.param(partial(with_callback, DecaysEachEpoch), id="decays each epoch"),
        pytest.param(partial(masked, kind=TrainsAScale), id="lasting gradient"),
        with_counts,
        with_curriculum,
        with_short_epoch,
        pytest.param(partial(masked, kind=Averaging), id="subclass"),
        pytest.param(partial(masked, kind=OwnLoader), id="own loader"),
        pytest.param(partial(masked, kind=SameCropsInEachEvaluation), id="new evaluation data"),
        pytest.param(partial(masked, model_init=bert), id="model_init"),
    ],
)
def test_programs(tmp_path, program):
    assert_resumes(tmp_path, program)


def test_a_first_evaluation_after_the_checkpoint_has_its_draws(tmp_path):
    assert_resumes(tmp_path, with_seeded_collator, (5,), arguments={"eval_steps": 8})


def test_workers_get_the_collator_as_their_epoch_began(tmp_path):
    assert_resumes(tmp_path, with_curriculum, (15,), arguments={"dataloader_num_workers": 1})


def sharded_stream(arguments):
    return masked(arguments, train_dataset=Shuffled(118))


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        (masked, {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}),
        (sharded_stream, {}),
        (sharded_stream, {"accelerator_config": {"dispatch_batches": False}}),
    ],
    ids=["accumulation", "dispatched stream", "sliced stream"],
)
def test_three_ranks(tmp_path, program, arguments):
    assert_resumes(tmp_path, program, (10, 15), arguments=arguments, ranks=3)
