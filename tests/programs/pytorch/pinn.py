"""A physics-informed network for Burgers' equation, trained by Adam and then by L-BFGS."""

import numpy as np
import torch
import torch.nn as nn

torch.manual_seed(1234)
device = torch.device("cpu")
nu = 0.01 / np.pi

net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
for m in net:
    if isinstance(m, nn.Linear):
        nn.init.xavier_normal_(m.weight)

grid_x, grid_t = torch.meshgrid(torch.linspace(-1, 1, 4), torch.linspace(0, 1, 4), indexing="ij")
x_f = grid_x.reshape(-1, 1).to(device).requires_grad_()
t_f = grid_t.reshape(-1, 1).to(device).requires_grad_()
x_0 = torch.tensor(np.linspace(-1, 1, 16)[:, None], dtype=torch.float32, device=device)
u_0 = -torch.sin(torch.pi * x_0)


def gradient(y, x):
    return torch.autograd.grad(y, x, grad_outputs=torch.ones_like(y), create_graph=True, retain_graph=True)[0]


def compute_loss():
    u = net(torch.cat([x_f, t_f], dim=1))
    u_x = gradient(u, x_f)
    residual = gradient(u, t_f) + u * u_x - nu * gradient(u_x, x_f)
    start = net(torch.hstack((x_0, torch.zeros_like(x_0))))
    return torch.mean(residual**2) + nn.functional.mse_loss(start, u_0)


adam = torch.optim.Adam(net.parameters(), lr=1e-2)


def train_step():
    adam.zero_grad()
    loss = compute_loss()
    loss.backward()
    adam.step()
    return loss


for it in range(5):
    print(f"Adam {it} loss {train_step().item():.5e}")

lbfgs = torch.optim.LBFGS(net.parameters(), lr=1.0, max_iter=3, history_size=10, line_search_fn="strong_wolfe")


def closure():
    lbfgs.zero_grad()
    loss = compute_loss()
    loss.backward()
    return loss


for it in range(3):
    print(f"L-BFGS {it} loss {lbfgs.step(closure).item():.5e}")

with torch.no_grad():
    error = torch.linalg.norm(net(torch.hstack((x_0, 0 * x_0))) - u_0) / torch.linalg.norm(u_0)
print(f"relative error at the start {error.item():.5e}")
