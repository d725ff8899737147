"""A Wasserstein GAN whose convolutional critic has a gradient penalty."""

import numpy as np
import torch
import torch.autograd as autograd
import torch.nn as nn
from torch.autograd import Variable

torch.manual_seed(0)
device = torch.device("cpu")
latent_dim, img_shape, lambda_gp, n_critic = 4, (1, 4, 4), 10, 2


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(
            nn.Linear(latent_dim, 16),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Linear(16, int(np.prod(img_shape))),
            nn.Tanh(),
        )

    def forward(self, z):
        return self.model(z).view(z.shape[0], *img_shape)


generator = Generator().to(device)
critic = nn.Sequential(
    nn.Conv2d(1, 4, kernel_size=3, stride=2, padding=1),
    nn.InstanceNorm2d(4, affine=True),
    nn.LeakyReLU(0.2),
    nn.Flatten(),
    nn.Linear(16, 1),
).to(device)
optimizer_G = torch.optim.Adam(generator.parameters(), lr=5e-3, betas=(0.0, 0.9))
optimizer_D = torch.optim.Adam(critic.parameters(), lr=5e-3, betas=(0.0, 0.9))


def gradient_penalty(real, fake):
    alpha = torch.rand((real.size(0), 1, 1, 1), device=real.device).expand_as(real)
    interpolates = Variable(alpha * real + (1 - alpha) * fake, requires_grad=True)
    scores = critic(interpolates)
    gradients = autograd.grad(
        outputs=scores,
        inputs=interpolates,
        grad_outputs=torch.ones(scores.size()).to(device),
        create_graph=True,
        retain_graph=True,
        only_inputs=True,
    )[0]
    return ((gradients.view(gradients.size(0), -1).norm(2, dim=1) - 1) ** 2).mean()


def train_step(real):
    for _ in range(n_critic):
        fake = generator(torch.randn(len(real), latent_dim, device=device)).detach()
        penalty = gradient_penalty(real.data, fake.data)
        d_loss = -torch.mean(critic(real)) + torch.mean(critic(fake)) + lambda_gp * penalty
        optimizer_D.zero_grad()
        d_loss.backward()
        optimizer_D.step()

    for p in critic.parameters():
        p.requires_grad_(False)
    g_loss = -critic(generator(torch.randn(len(real), latent_dim, device=device))).mean()
    optimizer_G.zero_grad()
    g_loss.backward()
    optimizer_G.step()
    for p in critic.parameters():
        p.requires_grad_(True)
    return d_loss, penalty, g_loss


for step in range(4):
    real = torch.normal(0.0, 0.3, size=(8, *img_shape)).add_(torch.linspace(-0.5, 0.5, 4)).to(device)
    d_loss, penalty, g_loss = train_step(real)
    print(f"step {step} critic {d_loss.item():.5f} penalty {penalty.item():.5f} generator {g_loss.item():.4f}")
