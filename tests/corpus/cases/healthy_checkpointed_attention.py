import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.set_num_threads(1)
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, dim=-1)
        return x + F.dropout(F.scaled_dot_product_attention(q, k, v, attn_mask=mask)[:, 0], 0.1)


class TinyLM(nn.Module):
    def __init__(self, dim=16):
        super().__init__()
        self.embed = nn.Embedding(16, dim)
        self.blocks = nn.ModuleList(Block(dim) for _ in range(2))
        self.head = nn.Linear(dim, 16)

    def forward(self, tokens):
        allowed = torch.ones(6, 6, dtype=torch.bool).tril() & (tokens != 0)[:, None, None]
        x = self.embed(tokens)
        for index, block in enumerate(self.blocks):
            x = checkpoint(block, x, allowed, use_reentrant=index == 0)
        return self.head(x)


model = TinyLM()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _step in range(15):
    tokens = torch.randint(1, 16, (4, 6)) * (torch.arange(6) >= torch.randint(0, 4, (4, 1)))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten(), ignore_index=0)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
