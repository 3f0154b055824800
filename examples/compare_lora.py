"""Can anything beat today's optimizer on a LoRA fine-tune? This asks `compare`.

python examples/compare_lora.py book.txt
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from headway import lab

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 file to train on")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--trials", type=int, default=24)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.text.read_text("utf-8"), verbose=False)["input_ids"])
windows = tokens.unfold(0, 32, 32)
windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
lora = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)

workload = lab.Workload(
    model=lambda: get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora),
    loss=lambda model, batch: model(input_ids=batch, labels=batch).loss,
    train=DataLoader(windows[48:], batch_size=2, shuffle=True),
    validation=[windows[:16]],
    test=[windows[16:48]],
    steps=args.steps,
    schedule="linear",
    warmup=2,
    max_grad_norm=1.0,
)
mine = lab.Contender("mine", torch.optim.AdamW, {"lr": 2e-4})
optimizers = ["adamw", mine, "adamwt", "muont"]
print(lab.compare(workload, optimizers, trials=args.trials, seeds=10, evaluations=1))
