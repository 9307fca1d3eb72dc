"""Kinds of labels, and Routed containers to give them to."""

import torch
from helpers import Headed, convnet, ids, mlp, rand

import orchestrator as orc

M = 5


SKEW = torch.tensor([0.55, 0.3, 0.1, 0.03, 0.02])


def labels_of(kind, rows):
    if kind == "integer":
        return torch.multinomial(SKEW, rows, True) if rows else ids(0)
    hot = torch.rand(rows, M) < SKEW
    return hot.long() if kind == "multi_hot" else (hot * rand(rows, M)).requires_grad_()


def routed_case(member, kind, overlap, execution="auto"):
    """Batches have rare labels, and now and then no row or one label only."""
    make, shape = (mlp, (4,)) if member == "mlp" else (convnet, (2, 6, 6))
    model = Headed(orc.Routed([make() for _ in range(M)], overlap=overlap, execution=execution))
    steps = iter(range(1000))

    def batch():
        step = next(steps)
        rows = 0 if step % 10 == 3 else 12
        labels = torch.full((rows,), 1) if step % 10 == 6 else labels_of(kind, rows)
        return rand(rows, *shape, grad=True), labels

    return model, batch


LABELS = [("integer", "sum")] + [(kind, how) for kind in ("multi_hot", "weighted") for how in ("sum", "mean", "last")]
