"""What `everyrank run` does for the daily loop's task, in plain PyTorch: a CSV in, weights out."""

import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

source, epochs, out = sys.argv[1:]
torch.manual_seed(0)
table = torch.from_numpy(np.loadtxt(source, np.float32, delimiter=",", skiprows=1))
train, test = random_split(TensorDataset(table[:, :-1], table[:, -1].long()), [0.9, 0.1])
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 3))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(int(epochs)):
    for features, labels in DataLoader(train, batch_size=64, shuffle=True):
        nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        features, labels = test[:]
        print(nn.functional.cross_entropy(model(features), labels).item())
torch.save(model.state_dict(), out)
