"""A job that knows nothing of ucc_rs: it trains a tiny model, and generates with it on all ranks.

    torchrun --nproc-per-node 2 transformers_job.py FOLDER

Rank 0 writes what came out to FOLDER/outcome.json.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

folder = Path(sys.argv[1])
transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=128, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
texts = torch.randint(3, config.vocab_size, (32, 16))
trainer = transformers.Trainer(
    transformers.LlamaForCausalLM(config),
    transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=8,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        logging_steps=1,
        disable_tqdm=True,
    ),
    train_dataset=[{"input_ids": text, "labels": text} for text in texts],
)
trainer.train()
trainer.save_model(folder / "model")
dist.barrier()

model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", tp_plan="auto")
with torch.profiler.profile() as profile:
    text = model.generate(texts[:2, :4], max_new_tokens=12, do_sample=False)
if dist.get_rank() == 0:
    outcome = {
        "group": type(dist.group.WORLD).__name__,
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "text": text.tolist(),
        "allreduces": sum(event.name == "gloo:all_reduce" for event in profile.events()),
    }
    (folder / "outcome.json").write_text(json.dumps(outcome))
dist.destroy_process_group()
