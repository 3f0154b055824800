"""Fine-tunes a language model with Transformers' Trainer. Run it again to resume.

python examples/transformers_trainer.py book.txt --out runs/trainer
"""

import argparse
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

import headway

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 file to train on")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--optimizer", default="MuonT", help="any of headway's, such as AdamWT")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--stop-at", type=int, help="save and stop after this step")
parser.add_argument("--dtype", default="float32", help="of the weights; try bfloat16")
args = parser.parse_args()


class Stop(TrainerCallback):
    def on_step_end(self, _, state, control, **kwargs):
        if state.global_step == args.stop_at:
            control.should_save = control.should_training_stop = True


tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.text.read_text("utf-8"), verbose=False)["input_ids"])
args.out.mkdir(parents=True, exist_ok=True)

trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype),
    args=TrainingArguments(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        learning_rate=5e-5,
        warmup_steps=2,
        weight_decay=0.01,
        logging_steps=max(1, args.steps // 10),
        dataloader_pin_memory=torch.cuda.is_available(),
    ),
    train_dataset=[{"input_ids": x, "labels": x} for x in tokens.unfold(0, 64, 64)],
    callbacks=[Stop()],
)
headway.use_in_trainer(trainer, getattr(headway, args.optimizer))
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out))
torch.save(trainer.model.state_dict(), args.out / "model.pt")
