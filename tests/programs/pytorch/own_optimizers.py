"""Three optimisers written by hand: Muon for the hidden matrix, Lion for the other matrices, and Adam for the rest."""

# ruff: noqa: C408

import math

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, required

torch.manual_seed(0)


class Lion(Optimizer):
    def __init__(self, params, lr=required, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self, closure=None):
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in filter(lambda p: p.grad is not None, group["params"]):
                state = self.state[p]
                if len(state) == 0:
                    state["exp_avg"] = torch.zeros_like(p, memory_format=torch.preserve_format)
                p.data.mul_(1 - group["lr"] * group["weight_decay"])
                p.add_(state["exp_avg"].clone().mul_(beta1).add(p.grad, alpha=1 - beta1).sign_(), alpha=-group["lr"])
                state["exp_avg"].mul_(beta2).add_(p.grad, alpha=1 - beta2)
        return loss


class Muon(torch.optim.Optimizer):
    def __init__(self, params, lr=0.02, momentum=0.95):
        super().__init__(params, dict(lr=lr, momentum=momentum))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if "momentum_buffer" not in self.state[p]:
                    self.state[p]["momentum_buffer"] = torch.zeros_like(p.grad)
                buffer = self.state[p]["momentum_buffer"].lerp_(p.grad, 1 - group["momentum"])
                x = p.grad.lerp(buffer, group["momentum"])
                x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
                for _ in range(3):
                    x = 1.5 * x - 0.5 * x @ x.mT @ x
                p.sub_(x.type_as(p), alpha=group["lr"])


class MyAdam(Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps))

    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                grad, state = p.grad.data, self.state[p]
                if grad.is_sparse:
                    raise RuntimeError("MyAdam does not take sparse gradients")
                if not state:
                    state.update(step=0, m=torch.zeros_like(p.data), v=torch.zeros_like(p.data))
                state["step"] += 1
                state["m"].mul_(beta1).add_(grad, alpha=1 - beta1)
                state["v"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
                step_size = group["lr"] * math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
                p.data.addcdiv_(state["m"], state["v"].sqrt().add_(group["eps"]), value=-step_size)


model = nn.Sequential(nn.Linear(3, 8), nn.Mish(), nn.Linear(8, 8), nn.Mish(), nn.Linear(8, 1))
lion = Lion([model[0].weight, model[-1].weight], lr=1e-2, weight_decay=0.1)
muon = Muon([model[2].weight])
adam = MyAdam([p for name, p in model.named_parameters() if "bias" in name], lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(adam, T_max=6)
x = torch.randn(16, 3)
y = x.prod(dim=1, keepdim=True) + 1


def train_step(x, y):
    model.zero_grad(set_to_none=True)
    loss = nn.HuberLoss(delta=0.5)(model(x), y)
    loss.backward()
    lion.step()
    muon.step()
    return loss


for step in range(6):
    loss = train_step(x, y)
    adam.step()
    scheduler.step()
    print(f"step {step} loss {loss.item():.5f}")
    if step == 2:
        torch.save({"step": step, "adam": adam.state_dict(), "scheduler": scheduler.state_dict()}, "state.pth")
        saved = torch.load("state.pth")
        adam.load_state_dict(saved["adam"])
        scheduler.load_state_dict(saved["scheduler"])
