"""Fine-tunes distilgpt2 with LoRA on Python's own help pages: `python sft_lora.py`. Kill it, and start it again."""

from pathlib import Path
from pydoc_data.topics import topics

import transformers
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import lightning_det

FOLDER = Path("runs/sft")

transformers.set_seed(42)
paragraphs = [text for page in topics.values() for text in page.split("\n\n") if len(text) > 200]
settings = SFTConfig(
    str(FOLDER),
    max_steps=24,
    per_device_train_batch_size=2,
    max_length=48,
    learning_rate=1e-3,
    save_steps=8,
    logging_steps=4,
    bf16=False,
    report_to=[],
)
trainer = SFTTrainer(
    "distilbert/distilgpt2",
    settings,
    train_dataset=Dataset.from_dict({"text": paragraphs}),
    peft_config=LoraConfig(lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM"),
)
det = lightning_det.attach(trainer)
trainer.train(resume_from_checkpoint=any(FOLDER.glob("checkpoint-*")))
print(det.report.status)
print(f"Weights: {lightning_det.fingerprint(trainer.model.state_dict()):016x}")
