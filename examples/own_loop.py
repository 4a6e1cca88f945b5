"""A plain PyTorch loop that resumes exactly, using only tpuloop's data and checkpoint parts.

python own_loop.py [RUN_DIR]
"""

import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import tpuloop

STEPS = 600

images, labels = load_digits(return_X_y=True)
dataset = torch.utils.data.TensorDataset(torch.tensor(images).float() / 16, torch.tensor(labels))
batches = tpuloop.Batches(dataset, batch_size=64, seed=0)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

run_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/own-loop"
with tpuloop.Checkpoints(run_dir, model=model, optimizer=optimizer) as checkpoints:
    print(f"Starting at step {checkpoints.step}")
    for step in range(checkpoints.step, STEPS):
        inputs, targets = batches[step]  # this also seeds the step's dropout
        loss = F.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (step + 1) % 50 == 0:
            checkpoints.save(step + 1)
            print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)
