"""A sampled table of which each rank holds a part. A second run resumes at any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/train_sharded.py out/sharded
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toy import CLASSES, EPOCHS, SAMPLES, join_job, leave_job, make_dataset, make_model

from softtarget_ext import IndexedDataset, SoftTargetLoss

folder = Path(sys.argv[1])
device = join_job()
model = DistributedDataParallel(make_model().to(device))
criterion = SoftTargetLoss(SAMPLES, CLASSES, draws=16, shard=True, device=device)
state = {"model": model.module, "criterion": criterion}
if folder.exists():
    dcp.load(state, checkpoint_id=folder)  # each rank reads the samples that it now owns

optimizer = torch.optim.SGD(model.parameters(), lr=0.2)  # no momentum, so no state to save
train_set = make_dataset()
sampler = DistributedSampler(train_set)
for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for x, y, index in DataLoader(IndexedDataset(train_set), batch_size=16, sampler=sampler):
        optimizer.zero_grad()
        criterion(model(x.to(device)), y, index).backward()
        optimizer.step()

dcp.save(state, checkpoint_id=folder)

# Reading a sharded table is a collective, so every rank takes part.
fewest, most = criterion.visits.full_tensor().aminmax()
peaks = criterion.averages(torch.arange(SAMPLES)).argmax(1).cpu()
if dist.get_rank() == 0:
    agreement = (peaks == train_set.tensors[1]).float().mean()
    print(f"{fewest} to {most} visits a sample; {agreement:.0%} of averages peak at the label")
leave_job()
