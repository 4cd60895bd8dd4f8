"""A pipeline of each library under `DeterministicLoop`, against the same loop without it."""

from collections import Counter

import pytest

from tests.libraries import test_albumentations as albumentations
from tests.libraries import test_hugging_face as hugging_face
from tests.libraries import test_lhotse as lhotse
from tests.libraries import test_litdata as litdata
from tests.libraries import test_monai as monai
from tests.libraries import test_torchdata as torchdata
from tests.libraries import test_webdataset as webdataset
from tests.libraries.fits import prepare_rank
from tests.loop.script import Script, assert_resumes, numbers_by_epoch
from tests.support.namespace import pl
from tests.support.processes import on_ranks

pytestmark = pytest.mark.libraries
PIPELINES = [
    (albumentations.Seeded, 0),
    (hugging_face.SetsEpoch, 0),
    (hugging_face.SetsEpochPersistent, 2),
    (hugging_face.InStatefulLoader, 0),
    (lhotse.DynamicBucketing, 0),
    (litdata.Single, 2),
    (litdata.Combined, 0),
    (litdata.ParallelCycling, 0),
    (monai.InItsLoader, 0),
    (torchdata.MapStyle, 0),
    (torchdata.Stream, 2),
    (torchdata.Nodes, 0),
    (webdataset.DetShuffle, 0),
    (webdataset.InWebLoaderPersistent, 2),
    (webdataset.Resampled, 0),
]


class OnAPipeline(Script):
    program = workers = None

    def make_loader(self):
        self.source = self.program(self.folder / "data", self.workers)
        self.source.trainer = pl.Trainer(accelerator="cpu", logger=False)  # only to tell its rank
        return self.source.loader()

    def before_epoch(self, epoch):
        if issubclass(self.program, hugging_face.SetsEpoch):
            self.loader.dataset.set_epoch(epoch)
        elif issubclass(self.program, lhotse.Simple):
            self.loader.sampler.set_epoch(epoch)

    def forward(self, batch):
        rows = self.source.rows_of(batch)[:, :3]
        return super().forward(rows.repeat(2, 1) if len(rows) == 1 else rows)  # for the batch norm


def keeps_its_meaning_and_resumes(root, program, workers):
    prepare_rank(1)
    kind = type(program.__name__, (OnAPipeline,), {"program": program, "workers": workers})
    stock = numbers_by_epoch(plain := kind(root).run_without_loop())
    first_end = plain.journal.index(("after", 0))
    whole = numbers_by_epoch(assert_resumes(kind, root, ("step 2", "epoch 0", f"step {first_end + 3}")))
    view = list if program.seeds_itself else Counter
    assert list(map(view, whole)) == list(map(view, stock))
    assert list(map(whole.index, whole)) == list(map(stock.index, stock))


@pytest.mark.parametrize(("program", "workers"), PIPELINES, ids=lambda value: getattr(value, "__qualname__", value))
def test_keeps_its_meaning_and_resumes(tmp_path, program, workers):
    (tmp_path / "data").mkdir()
    program.write(tmp_path / "data")
    on_ranks(keeps_its_meaning_and_resumes, tmp_path, program, workers, ranks=1)
