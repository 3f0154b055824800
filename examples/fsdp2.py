"""FSDP2 with distributed checkpoints. Run it again, on any number of ranks, to resume.

torchrun --nproc-per-node 2 examples/fsdp2.py --out runs/fsdp2
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import headway

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--stop-at", type=int, help="save and stop after this step")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 1)).to(device)
fully_shard(model, mesh=dist.init_device_mesh(device, (ranks,)))
optimizer = headway.AdamWT(model.parameters(), lr=1e-2, max_grad_norm=1.0)


def state_at(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


step = 0
if (checkpoint := args.out / "checkpoint").exists():
    dcp.load(state := state_at(step), checkpoint_id=checkpoint)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    step = state["step"]

while step < (args.stop_at or args.steps):
    torch.manual_seed(step := step + 1)
    inputs = torch.randn(48, 8)[rank::ranks].to(device)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True).sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)

dcp.save(state_at(step), checkpoint_id=checkpoint)
weights = {name: value.full_tensor() for name, value in model.state_dict().items()}
if rank == 0:
    torch.save(weights, args.out / "model.pt")
dist.barrier()
dist.destroy_process_group()
os._exit(0)  # Gloo's threads can abort an interpreter that is shutting down
