"""FSDP2 and a distributed checkpoint, from which a second run resumes at any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/train_fsdp.py out/fsdp
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from toy import CLASSES, EPOCHS, SAMPLES, join_job, leave_job, make_dataset, make_model, report

from softtarget_ext import IndexedDataset, SoftTargetLoss

folder = Path(sys.argv[1])
device = join_job()
mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
model = fully_shard(make_model(), mesh=mesh)
criterion = SoftTargetLoss(SAMPLES, CLASSES)
state = {"model": model, "criterion": criterion}
if folder.exists():
    dcp.load(state, checkpoint_id=folder)

optimizer = torch.optim.SGD(model.parameters(), lr=0.2)  # no momentum, so no state to save
train_set = IndexedDataset(make_dataset())
sampler = DistributedSampler(train_set)
for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for x, y, index in DataLoader(train_set, batch_size=16, sampler=sampler):
        optimizer.zero_grad()
        criterion(model(x.to(device)), y, index).backward()
        optimizer.step()

dcp.save(state, checkpoint_id=folder)  # the table is written once, not once for each rank
if dist.get_rank() == 0:
    report(criterion)
leave_job()
