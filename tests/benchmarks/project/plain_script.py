"""The tutorial's first step, as a torch script without Twinstep."""

import torch
from spirals import Spirals
from torch_mlp import Mlp

data = Spirals("train")
model = Mlp(**data.facts)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
batch = next(iter(torch.utils.data.DataLoader(data, 64, shuffle=True)))
loss = model(batch | {"point": batch["point"].float()}, {})["loss"].mean()
loss.backward()
optimizer.step()
print(f"1/1 loss {loss.item()}", flush=True)
