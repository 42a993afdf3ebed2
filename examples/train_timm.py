"""timm's create_loader, with its collator, prefetcher, mixup and binary cross-entropy.

python examples/train_timm.py
The lines that differ from train_timm_plain.py are all that SoftTarget needs.
"""

import numpy as np
import torch
from timm.data import Mixup, create_loader
from timm.loss import BinaryCrossEntropy
from toy_images import CLASSES, EPOCHS, SIZE, Colours, make_model, report

from softtarget_ext import SoftTargetLoss

np.random.seed(0)  # timm's mixup draws from NumPy
device = torch.device("cpu")
options = {"input_size": (3, SIZE, SIZE), "batch_size": 16, "num_workers": 1, "device": device}
train_set = Colours()
soft = SoftTargetLoss(len(train_set), CLASSES, label_smoothing=0.1)
mixup = Mixup(0.2, cutmix_alpha=1.0, label_smoothing=0.0, num_classes=CLASSES, multi_label=True)
loader = soft.track(create_loader(train_set, is_training=True, **options), lookahead=1)

model = make_model().to(device)
criterion = BinaryCrossEntropy(smoothing=0.0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for epoch in range(EPOCHS):
    mixup.mixup_enabled = epoch < EPOCHS - 1
    if epoch in range(soft.burn_in, EPOCHS, 2):
        soft.refresh(model, loader)
    for x, y in loader:
        x, y = mixup(x, soft.targets(y))
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()
report(model, create_loader(Colours(), **options))
