"""One rank of a sharded model. Only rank 0's batch is packed. Saves the summed gradients."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

from tiny_models import batch, build

POSITIONS = ([0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5, 6])

needs_fsdp2 = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this PyTorch's FSDP2 needs a GPU"
)


def backward(model, rank):
    ids = batch("x" * 7, seed=rank)["input_ids"]
    model(ids, position_ids=torch.tensor([POSITIONS[rank]])).logits.square().mean().backward()


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=2, rank=rank
    )
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    model = build("llama").requires_grad_().train()
    for each in (*model.model.layers, model):
        fully_shard(each, mesh=mesh)
    backward(model, rank)
    found = {name: 2 * each.grad.full_tensor() for name, each in model.named_parameters()}
    torch.save(found, folder / f"{rank}.pt")
    distributed.destroy_process_group()
