"""Behind real libraries, a tracked loader stays in step or refuses before it files a row."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.support.filing import (
    CLASSES,
    LABELS,
    LOGITS,
    SAMPLES,
    assert_filed,
    make_criterion,
    make_loader,
)


def timm_prefetcher(loader):
    from timm.data.loader import PrefetchLoader

    return PrefetchLoader(loader, (0, 0, 0), (1 / 255,) * 3, device=torch.device("cpu"))


def fit_with_lightning(criterion, loader, **options):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.criterion = criterion
            self.shift = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.criterion(batch[0] + self.shift, batch[1])

        def validation_step(self, batch):
            return self.criterion(*batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True, **options)
    trainer.fit(Classifier(), loader, make_loader(shuffle=False))


@pytest.mark.parametrize("batch_size", [4, SAMPLES])
def test_behind_timms_prefetcher_nothing_is_filed(batch_size):
    criterion = make_criterion()
    images = TensorDataset(LOGITS.view(SAMPLES, CLASSES, 1, 1), LABELS)
    loader = timm_prefetcher(criterion.track(make_loader(images, batch_size=batch_size)))
    with pytest.raises(RuntimeError, match=r"prefetchers.*IndexedDataset"):
        next(iter(loader))
    assert_filed(criterion, 0)


def test_timms_prefetcher_needs_a_lookahead():
    with pytest.raises(TypeError, match=r"got PrefetchLoader.*lookahead.*IndexedDataset"):
        make_criterion().track(timm_prefetcher(make_loader()))


def test_timms_prefetcher_with_a_lookahead():
    criterion = make_criterion()
    plain = make_loader(TensorDataset(LOGITS.view(SAMPLES, CLASSES, 1, 1), LABELS))
    loader = criterion.track(timm_prefetcher(plain), lookahead=1)
    assert (len(loader), loader.sampler, loader.mixup_enabled) == (3, plain.sampler, False)
    for images, labels in loader:
        criterion(images.flatten(1), labels)
    criterion.refresh(nn.Flatten(), loader)
    assert_filed(criterion, 2)


def test_accelerates_loader_with_a_lookahead():
    from accelerate.data_loader import prepare_data_loader

    criterion = make_criterion()
    for batch in criterion.track(prepare_data_loader(make_loader()), lookahead=1):
        criterion(*batch)
    assert_filed(criterion, 1)


def test_accelerate_is_refused_without_a_lookahead():
    from accelerate.data_loader import prepare_data_loader

    criterion = make_criterion()
    with pytest.raises(TypeError, match=r"got DataLoaderShard.*IndexedDataset"):
        criterion.track(prepare_data_loader(make_loader()))
    batches = iter(prepare_data_loader(criterion.track(make_loader())))
    with pytest.raises(ValueError, match=r"(?s)IndexedDataset.*rebuilds the loader"):
        criterion(*next(batches))
    assert_filed(criterion, 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_keeps_step_with_a_loader_that_has_a_length():
    criterion = make_criterion()
    fit_with_lightning(criterion, criterion.track(make_loader()), val_check_interval=2)
    assert_filed(criterion, 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_reads_ahead_of_a_loader_without_one_and_is_refused():
    criterion = make_criterion()
    loader = criterion.track(make_loader(shuffle=False, sampler=iter(range(SAMPLES))))
    with pytest.raises(RuntimeError, match=r"frameworks.*IndexedDataset"):
        fit_with_lightning(criterion, loader)
    assert_filed(criterion, 0)
