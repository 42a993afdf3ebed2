"""DistributedDataParallel: torchrun --standalone --nproc-per-node 2 examples/train_ddp.py"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toy import CLASSES, EPOCHS, join_job, leave_job, make_dataset, make_model, report

from softtarget_ext import SoftTargetLoss

device = join_job()
train_set = make_dataset()
model = DistributedDataParallel(make_model().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

criterion = SoftTargetLoss(len(train_set), CLASSES)  # the whole set's size, not this rank's share
sampler = DistributedSampler(train_set)
loader = criterion.track(DataLoader(train_set, batch_size=16, sampler=sampler))

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        criterion(model(x.to(device)), y.to(device)).backward()
        optimizer.step()

if dist.get_rank() == 0:  # every rank holds the whole table
    report(criterion)
leave_job()
