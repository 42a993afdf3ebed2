"""timm's create_loader, with its collator, prefetcher, mixup and binary cross-entropy.

python examples/train_timm_plain.py
This is train_timm.py without SoftTarget, for comparison.
"""

import numpy as np
import torch
from timm.data import FastCollateMixup, create_loader
from timm.loss import BinaryCrossEntropy
from toy_images import CLASSES, EPOCHS, SIZE, Colours, make_model, report

np.random.seed(0)  # timm's mixup draws from NumPy
device = torch.device("cpu")
options = {"input_size": (3, SIZE, SIZE), "batch_size": 16, "num_workers": 1, "device": device}
train_set = Colours()
mixup = FastCollateMixup(0.2, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=CLASSES)
loader = create_loader(train_set, is_training=True, collate_fn=mixup, **options)

model = make_model().to(device)
criterion = BinaryCrossEntropy(smoothing=0.0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for epoch in range(EPOCHS):
    mixup.mixup_enabled = epoch < EPOCHS - 1
    for x, y in loader:
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()
report(model, create_loader(Colours(), **options))
