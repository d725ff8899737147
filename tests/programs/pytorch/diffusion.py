"""A denoising diffusion model with a one-level U-Net, an average of its weights, and sampling."""

import copy
import math

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
device = "cpu"
T, C = 4, 8
betas = torch.linspace(0.05, 0.4, T, device=device)
alphas_cumprod = torch.cumprod(1.0 - betas, axis=0)
alphas_cumprod_prev = F.pad(alphas_cumprod[:-1], (1, 0), value=1.0)
posterior_variance = betas * (1.0 - alphas_cumprod_prev) / (1.0 - alphas_cumprod)


def extract(a, t, x_shape):
    return a.gather(-1, t).reshape(t.shape[0], *((1,) * (len(x_shape) - 1)))


def timestep_embedding(t, dim):
    half = dim // 2
    freqs = torch.exp(-math.log(10000) * torch.arange(half, dtype=torch.float32, device=t.device) / half)
    args = t[:, None].float() * freqs[None]
    return torch.cat([args.sin(), args.cos()], dim=-1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(2, C), nn.Conv2d(C, C, 3, padding=1)
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(C, 2 * C))

    def forward(self, x, emb):
        scale, shift = self.time(emb)[..., None, None].chunk(2, dim=1)
        return x + self.conv(F.silu(self.norm(x) * (1 + scale) + shift))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.inc, self.blocks = nn.Conv2d(1, C, 1), nn.ModuleList([Block(), Block()])
        self.down, self.up = nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear", align_corners=False)
        self.outc = nn.Conv2d(2 * C, 1, 1)

    def forward(self, x, t):
        emb = timestep_embedding(t, C)
        skip = self.blocks[0](self.inc(x), emb)
        low = self.down(skip).flatten(2)
        attn = torch.einsum("b c i, b c j -> b i j", low, low).mul(C**-0.5).softmax(dim=-1)
        low = torch.einsum("b i j, b c j -> b c i", attn, low).unflatten(2, (2, 2))
        return self.outc(torch.cat([self.blocks[1](self.up(low), emb), skip], dim=1))


model = UNet().to(device)
ema = copy.deepcopy(model).eval().requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
data = torch.rand(4, 1, 4, 4, device=device) * 2 - 1


def train_step(x0):
    t = torch.randint(0, T, (x0.shape[0],), device=device).long()
    noise = torch.randn_like(x0)
    a = extract(alphas_cumprod, t, x0.shape)
    loss = F.smooth_l1_loss(model(a.sqrt() * x0 + (1 - a).sqrt() * noise, t), noise)
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for average, p in zip(ema.parameters(), model.parameters(), strict=True):
            average.lerp_(p, 0.5)
    return loss.detach()


@torch.no_grad()
def sample(net, shape):
    x = torch.randn(shape, device=device)
    for i in reversed(range(T)):
        eps = net(x, torch.full((shape[0],), i, device=device, dtype=torch.long))
        x = (x - betas[i] / torch.sqrt(1 - alphas_cumprod[i]) * eps) * torch.rsqrt(1 - betas[i])
        if i > 0:
            x += posterior_variance[i].sqrt() * torch.randn_like(x)
    return x.clamp_(-3, 3)


print(f"an untrained sample's spread {sample(ema, data.shape).std().item():.5f}")
for step in range(5):
    print(f"step {step} loss {train_step(data).item():.5f}")
print(f"a sample's spread {sample(ema, data.shape).std().item():.5f}")
