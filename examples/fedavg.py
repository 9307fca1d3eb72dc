"""Federated averaging on scikit-learn's digits: a client's training is written for one client, and run for 100."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import orchestrator as orc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLIENTS, ROWS, ROUNDS = 100, 15, 60


def model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def train_locally(client, optimizer, x, y):
    for _ in range(5):
        loss = F.cross_entropy(client(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.detach()


if __name__ == "__main__":
    torch.manual_seed(0)
    digits, order = load_digits(), torch.randperm(1797)
    x, y = torch.tensor(digits.data / 16).float()[order], torch.tensor(digits.target)[order]
    x, y = x.to(DEVICE), y.to(DEVICE)
    test_x, test_y = x[CLIENTS * ROWS :], y[CLIENTS * ROWS :]
    # Sorted by digit and dealt in runs of five, so that each client has about three digits.
    dealt = y[: CLIENTS * ROWS].argsort().view(-1, 5)[torch.randperm(CLIENTS * ROWS // 5)].view(CLIENTS, ROWS)

    server, clients = model().to(DEVICE), orc.Split([model() for _ in range(CLIENTS)]).to(DEVICE)
    optimizer = orc.optimizer(clients, torch.optim.SGD, lr=0.2, momentum=0.5)
    train_all = orc.for_each(train_locally)

    @orc.capture
    def one_round(x, y):
        orc.broadcast_(clients, server)
        optimizer.reset()
        losses = train_all(clients, optimizer, x, y)
        orc.average_(server, clients)
        return losses

    for _ in range(ROUNDS):
        one_round(x[dealt], y[dealt])
    print("The rounds were", "fused and recorded." if one_round.recorded else f"not recorded: {one_round.reason}.")
    print(f"The server's test accuracy is {(server(test_x).argmax(1) == test_y).float().mean():.3f}.")
