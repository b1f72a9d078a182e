"""One model in rowmill's modules with sparse gradients, and in torch's with dense ones."""

import torch

import rowmill as rm
from tests.reference import seeded

ROWS = 11
BATCHES = torch.randint(ROWS, (4, 5, 3), generator=seeded())


class Model(torch.nn.Module):
    def __init__(self, library=rm):
        super().__init__()
        sparse = library is rm
        self.words = library.Embedding(ROWS, 6, padding_idx=0, sparse=sparse)
        self.bag = library.EmbeddingBag(ROWS, 6, mode="sum", sparse=sparse)
        if sparse:
            self.tables = rm.Tables({name: rm.Table(ROWS, 6) for name in "ab"})
        else:
            self.tables = TorchTables({name: torch.nn.Embedding(ROWS, 6) for name in "ab"})
        self.attention, self.head = torch.nn.Linear(6, 1), torch.nn.Linear(18, 1)

    def forward(self, ids):
        factors = self.attention(self.words(ids))[..., 0].to(self.bag.weight.dtype)
        hidden = torch.cat([self.bag(ids, None, factors), self.tables(ids[:, :2])], 1)
        return (self.head(hidden.tanh()) - 3).square().mean()


class TorchTables(torch.nn.ModuleDict):
    def forward(self, ids):
        return torch.cat([table(ids[:, at]) for at, table in enumerate(self.values())], 1)


def twins():
    torch.manual_seed(0)
    ours, theirs = Model(), Model(torch.nn)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_same(ours, theirs, tolerance=1e-5):
    states = ours.state_dict(), theirs.state_dict()
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance)
