"""A variational autoencoder for small black and white images."""

import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(1)
device = torch.device("cpu")


class VAE(nn.Module):
    def __init__(self, pixels=36, hidden=16, latent=4):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(pixels, hidden), nn.ELU(), nn.Linear(hidden, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.ELU(), nn.Linear(hidden, pixels), nn.Sigmoid())

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=-1)
        z = mu + torch.randn_like(mu) * torch.exp(0.5 * logvar)
        return self.decoder(z), mu, logvar


images = torch.bernoulli(torch.linspace(0, 1, 6).expand(24, 1, 6, 6))
loader = DataLoader(TensorDataset(images, torch.zeros(len(images))), batch_size=8, shuffle=True)
model = VAE().to(device)
optimizer = optim.Adam(model.parameters(), lr=1e-2)


def train_step(x):
    optimizer.zero_grad()
    recon, mu, logvar = model(x)
    bce = F.binary_cross_entropy(recon, x.view(-1, 36), reduction="sum")
    kld = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
    loss = (bce + kld) / x.size(0)
    loss.backward()
    optimizer.step()
    return loss


for epoch in range(2):
    for x, _ in loader:
        print(f"epoch {epoch} loss {train_step(x.to(device)):.5f}")

with torch.no_grad():
    start, end = torch.randn(2, 1, 4, device=device)
    path = model.decoder(torch.lerp(start, end, torch.linspace(0, 1, steps=8).unsqueeze(1))).cpu().view(8, 1, 6, 6)
print(f"mean brightness along the path {path.mean().item():.5f}")
