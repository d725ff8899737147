"""An actor and a critic learn to keep a point near the origin, by pushing it left or right."""

from collections import deque

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.distributions import Categorical

torch.manual_seed(543)
rng = np.random.default_rng(543)
gamma, horizon = 0.9, 6


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.affine = nn.Linear(2, 16)
        self.action_head = nn.Linear(16, 2)
        self.value_head = nn.Linear(16, 1)
        torch.nn.init.orthogonal_(self.affine.weight, np.sqrt(2))
        self.saved_actions, self.rewards = [], []

    def forward(self, x):
        x = torch.tanh(self.affine(x))
        return F.softmax(self.action_head(x), dim=-1), self.value_head(x)


policy = Policy()
optimizer = optim.RMSprop(policy.parameters(), lr=3e-3)
eps = np.finfo(np.float32).eps.item()


def select_action(state):
    probs, value = policy(torch.from_numpy(state).float().unsqueeze(0))
    m = Categorical(probs)
    action = m.sample()
    policy.saved_actions.append((m.log_prob(action), value.squeeze(0), m.entropy()))
    return action.item()


def finish_episode():
    total, returns = 0, deque()
    for r in policy.rewards[::-1]:
        total = r + gamma * total
        returns.appendleft(total)
    returns = torch.tensor(returns, dtype=torch.float32)
    returns = (returns - returns.mean()) / (returns.std() + eps)
    policy_losses, value_losses = [], []
    for (log_prob, value, entropy), target in zip(policy.saved_actions, returns, strict=True):
        policy_losses.append(-log_prob * (target - value.item()) - 0.01 * entropy)
        value_losses.append(F.smooth_l1_loss(value, torch.tensor([target])))
    optimizer.zero_grad()
    loss = torch.cat(policy_losses).sum() + torch.stack(value_losses).sum()
    loss.backward()
    optimizer.step()
    del policy.rewards[:], policy.saved_actions[:]
    return loss.item()


for episode in range(4):
    state = rng.normal(size=2)
    for _ in range(horizon):
        speed = 0.5 * state[1] + (0.3 if select_action(state) else -0.3)
        state = np.array([state[0] + speed, speed])
        policy.rewards.append(-abs(state[0]))
    print(f"episode {episode} reward {sum(policy.rewards):.5f} loss {finish_episode():.5f}")
