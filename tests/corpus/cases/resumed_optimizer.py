import json

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

SAVED = """[
    {"step": 500, "exp_avg": [[0.1, -0.2, 0.0], [0.3, 0.1, -0.1]], "exp_avg_sq": [[0.1, 0.2, 0.1], [0.3, NaN, 0.1]]},
    {"step": 500, "exp_avg": [0.02, -0.02], "exp_avg_sq": [0.1, 0.1]}
]"""

model = nn.Linear(3, 2)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
entries = enumerate(json.loads(SAVED))
state = {i: {key: torch.tensor(value, dtype=torch.float32) for key, value in entry.items()} for i, entry in entries}
optimizer.load_state_dict({**optimizer.state_dict(), "state": state})

for _step in range(20):
    x = torch.randn(16, 3)
    loss = F.cross_entropy(model(x), (x[:, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
