"""torchvision's recipe: mixup and CutMix, repeated augmentation, model EMA and resuming.

python examples/train_torchvision.py out/torchvision.pt
The lines that differ from train_torchvision_plain.py are all that SoftTarget needs.
"""

import sys
from pathlib import Path

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from torchvision.transforms import v2
from toy_images import CLASSES, EPOCHS, SIZE, Colours, RepeatSampler, make_model, report

from softtarget_ext import SoftTargetLoss

path = Path(sys.argv[1])
path.parent.mkdir(parents=True, exist_ok=True)
to_tensor = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
prepare = v2.Compose([to_tensor, v2.Normalize([0.5] * 3, [0.25] * 3)])
train_set = Colours(v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip(), prepare]))
clean_loader = DataLoader(Colours(prepare), batch_size=32)
mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)])
sampler = RepeatSampler()
soft = SoftTargetLoss(len(train_set), CLASSES)
loader = soft.track(DataLoader(train_set, 16, sampler=sampler))

model = make_model()
averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)
criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
parts = {"model": model, "averaged": averaged, "optimizer": optimizer, "scheduler": scheduler}
parts["soft"] = soft

epochs_done = 0
if path.exists():
    saved = torch.load(path, weights_only=True)
    epochs_done = saved["epochs_done"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])

for epoch in range(epochs_done, EPOCHS):
    torch.manual_seed(epoch)  # a repeated epoch is augmented as it was the first time
    sampler.set_epoch(epoch)
    if epoch in range(soft.burn_in, EPOCHS, 2):
        soft.refresh(averaged, soft.track(clean_loader))
    for x, y in loader:
        x, y = mix(x, soft.targets(y))
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()
        averaged.update_parameters(model)
    scheduler.step()
    state = {name: part.state_dict() for name, part in parts.items()}
    torch.save({"epochs_done": epoch + 1, **state}, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)  # a stop while saving leaves the last one whole
report(averaged, clean_loader)
