import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class SignedRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        root = x.sign() * x.abs().sqrt()
        ctx.save_for_backward(root)
        return root

    @staticmethod
    def backward(ctx, grad):
        (root,) = ctx.saved_tensors
        return grad / (2 * root.abs())


class Bilinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(6, 4, bias=False)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        h = self.features(x)
        pooled = SignedRoot.apply(h.transpose(1, 2) @ h)
        return self.head(pooled.flatten(1))


model = Bilinear()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(40):
    x = torch.randn(8, 4, 6) * (torch.rand(8, 4, 1) > 0.35)
    loss = F.cross_entropy(model(x), (x[..., 0].abs().sum(1) > 2).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
