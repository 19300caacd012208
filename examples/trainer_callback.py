"""Grow a model under Hugging Face's Trainer. It needs: pip install transformers accelerate

python examples/trainer_callback.py
"""

from pathlib import Path

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from esper_harness import Everywhere, GrowerCallback, load_grown


def counting(samples: int) -> list[dict[str, Tensor]]:
    """Sequences that count upwards from anywhere."""
    rows = (torch.randint(32, (samples, 1)) + torch.arange(12)) % 32
    return [{"input_ids": row, "labels": row} for row in rows]


def main(folder: Path = Path("runs/trainer_example")) -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=32, n_positions=12, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    settings = TrainingArguments(
        str(folder), max_steps=64, learning_rate=2e-3, gradient_accumulation_steps=2, save_strategy="no", report_to=[]
    )
    trainer = Trainer(model, settings, train_dataset=counting(256), eval_dataset=counting(32))
    growth = GrowerCallback(trainer, controller=Everywhere("identity.adapter"))
    trainer.add_callback(growth)
    trainer.train()
    print(growth.grower.report())
    trainer.save_model()
    reloaded = load_grown(folder, GPT2LMHeadModel(config)).eval()
    print("After 3 4 5 comes", int(reloaded(torch.tensor([[3, 4, 5]])).logits[0, -1].argmax()))


if __name__ == "__main__":
    main()
