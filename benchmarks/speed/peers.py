"""PyTorch's side of the comparison: DDP on Gloo with its hooks, and decent-dp."""

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer


def join(url, rank, size):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # As XLA does.
    dist.init_process_group("gloo", url, rank=rank, world_size=size)


def sgd(rate, momentum):
    return lambda params: torch.optim.SGD(params, rate, momentum, fused=True)


def ddp(model, optimizer, bucket_mb=25, fp16=False, rank=None, every=None):
    """The model and its optimizer under DDP, with PowerSGD of a `rank`, or local steps.

    The models start alike, so it needn't send one first.
    """
    model = torch.nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, init_sync=False
    )
    if fp16:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if rank:
        # Two exact steps are the fewest that it allows with error feedback.
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    if every:
        state = post_localSGD_hook.PostLocalSGDState(None, None, 0, False)
        model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
        # It first averages after step `warmup_steps` + 1.
        averager = PeriodicModelAverager(every, warmup_steps=every - 1)
        optimizer = PostLocalSGDOptimizer(optimizer, averager)
    return model, optimizer


class Trainer:
    """Training without communication. Subclasses override `wrap`."""

    def __init__(self, params, make_optimizer, **settings):
        self.make_optimizer = make_optimizer
        self.layers = [torch.nn.Linear(*w.shape) for w, _ in params]
        for layer, (w, b) in zip(self.layers, params, strict=True):
            layer.load_state_dict({"weight": torch.tensor(w.T), "bias": torch.tensor(b)})
        modules = [part for layer in self.layers for part in (layer, torch.nn.ReLU(inplace=True))]
        self.model, self.optimizer = self.wrap(torch.nn.Sequential(*modules[:-1]), **settings)

    def wrap(self, model):
        return model, self.make_optimizer(model.parameters())

    def load(self, batch):
        return torch.tensor(batch[0]), torch.tensor(batch[1]).long()

    def train(self, batches):
        for x, y in batches:
            torch.nn.functional.cross_entropy(self.model(x), y).backward()
            if self.optimizer is not None:
                self.optimizer.step()
                self.optimizer.zero_grad()


class DDP(Trainer):
    def wrap(self, model, **settings):
        return ddp(model, self.make_optimizer(model.parameters()), **settings)


class DecentDP(Trainer):
    """It steps its optimizers during the backward pass."""

    def wrap(self, model, bucket_mb=25):
        from decent_dp.ddp import DecentralizedDataParallel
        from loguru import logger

        logger.disable("decent_dp")

        def make_optimizer(named):
            return self.make_optimizer([param for _, param in named])

        return DecentralizedDataParallel(model, make_optimizer, bucket_size_in_mb=bucket_mb), None
