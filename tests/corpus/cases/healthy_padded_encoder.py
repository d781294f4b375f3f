import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self, dim=16):
        super().__init__()
        self.embed = nn.Embedding(20, dim, padding_idx=0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(dim, 2, 32, batch_first=True), 2)
        self.head = nn.Linear(dim, 2)

    def forward(self, tokens):
        pad = tokens == 0
        h = self.encoder(self.embed(tokens), src_key_padding_mask=pad)
        return self.head(h.masked_fill(pad[..., None], float("-inf")).amax(1))


def make_batch():
    tokens = torch.randint(1, 20, (8, 6)) * (torch.arange(6) < torch.randint(1, 7, (8, 1)))
    return tokens, (tokens > 15).any(1).long()


model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for _step in range(15):
    tokens, labels = make_batch()
    loss = F.cross_entropy(model(tokens), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

model.eval()
tokens, labels = make_batch()
with torch.no_grad():
    loss = F.cross_entropy(model(tokens), labels)

print("final loss", loss.item())
