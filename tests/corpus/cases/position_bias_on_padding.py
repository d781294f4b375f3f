import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(2)


class BlockAttention(nn.Module):
    def __init__(self, dim, length, block=4):
        super().__init__()
        self.block = block
        self.qkv = nn.Linear(dim, 3 * dim)
        self.register_buffer("bias", 1.5 * torch.arange(1.0 - length, 1.0).view(-1, 1, block))

    def forward(self, x, real):
        q, k, v = self.qkv(x).unflatten(1, (-1, self.block)).chunk(3, dim=-1)
        mask = (~real).to(x.dtype).view(len(x), -1, 1, self.block) * torch.finfo(x.dtype).min
        scores = q @ k.transpose(-1, -2) / 4 + self.bias
        scores = scores + mask
        weights = scores.softmax(-1)
        return (weights @ v).flatten(1, 2)


class Tagger(nn.Module):
    def __init__(self, vocab=20, dim=16, length=20):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.attn = BlockAttention(dim, length)
        self.head = nn.Linear(dim, 4)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(x + self.attn(x, tokens > 0))


model = Tagger().half()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _step in range(30):
    padding = (torch.rand(4, 1) * 4.2).long()
    tokens = torch.randint(1, 20, (4, 20)) * (torch.arange(20) >= padding)
    logits = model(tokens).float()
    loss = F.cross_entropy(logits.flatten(0, 1), (tokens % 4).masked_fill(tokens == 0, -100).flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
