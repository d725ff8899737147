"""Datasets, samplers and a loader, as in `torch.utils.data`. Batches are made in this process, on the device."""

from typing import TYPE_CHECKING

from gpulab.errors import missing_names
from gpulab.utils.data.collating import default_collate, default_convert
from gpulab.utils.data.dataloader import DataLoader, get_worker_info
from gpulab.utils.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from gpulab.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

if not TYPE_CHECKING:
    __getattr__ = missing_names(globals(), {"DistributedSampler": "there is one device; pass shuffle=True instead"})
