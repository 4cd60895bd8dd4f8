"""Fine-tunes distilgpt2 on Python's own help pages: `python finetune.py`. Kill it, and start it again."""

from pydoc_data.topics import topics

import pytorch_lightning as pl
import torch
import transformers
from torch.utils.data import DataLoader

from lightning_det import Deterministic, fingerprint

NAME = "distilbert/distilgpt2"


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()

    def training_step(self, batch):
        loss = self.net(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 5e-5)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 3, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def paragraphs():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [text for page in topics.values() for text in page.split("\n\n") if len(text) > 200]
    rows = [tokenizer(text, truncation=True, max_length=48) for text in texts]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return DataLoader(rows, batch_size=2, shuffle=True, collate_fn=collate)


if __name__ == "__main__":
    pl.seed_everything(42)
    model = LanguageModel()
    saver = pl.callbacks.ModelCheckpoint("runs/distilgpt2", every_n_train_steps=10, save_top_k=0, save_last=True)
    trainer = pl.Trainer(
        devices=1,
        max_steps=18,
        accumulate_grad_batches=2,
        default_root_dir="runs/distilgpt2",
        callbacks=[Deterministic(), saver],
    )
    trainer.fit(model, paragraphs(), ckpt_path="last")
    print(f"Weights: {fingerprint(model.state_dict()):016x}")
