"""A two-tower recommender on made-up clicks, with gradient accumulation and clipping.

Both towers read the item table, and it still gets one update a step.
"""

import torch

import rowmill as rm

USERS, ITEMS, GENRES, DIM = 2000, 1000, 20, 32
BATCH, MICRO_BATCHES = 128, 4


def clicks(count):
    """Each user keeps to one genre. Returns users, five items that each saw, and the next item."""
    users = torch.randint(USERS, (count,))
    items = torch.randint(ITEMS // GENRES, (count, 6)) * GENRES + users[:, None] % GENRES
    return users, items[:, :5], items[:, 5]


class TwoTowers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        items = rm.Table(ITEMS, DIM, pooling="mean", features=["history", "candidate"])
        self.tables = rm.Tables({"user": rm.Table(USERS, DIM), "item": items})
        for name in ("user", "item"):
            torch.nn.init.normal_(self.tables.weight(name), std=0.05)
        self.user_tower = torch.nn.Linear(2 * DIM, DIM)
        self.item_tower = torch.nn.Linear(DIM, DIM)

    def forward(self, users, history, candidates):
        """Every user's score for every candidate of the batch."""
        batch = {"user": users, "history": history, "candidate": candidates}
        pooled = self.tables.split(self.tables(batch))
        queries = self.user_tower(torch.cat([pooled["user"], pooled["history"]], 1))
        return queries @ self.item_tower(pooled["candidate"]).t()


def main():
    torch.manual_seed(0)
    model = TwoTowers()
    optimizer = rm.optim.AdagradW(model.parameters(), lr=0.05, weight_decay=0.01)
    for step in range(51):
        if step % 10 == 0:
            with torch.inference_mode():
                users, history, candidates = clicks(1000)
                best = candidates[model(users, history, candidates).argmax(1)]
                hits = (best % GENRES == users % GENRES).float().mean()
            print(f"step {step}: top picks in the user's genre {hits:.3f}")
        for _ in range(MICRO_BATCHES):
            loss = torch.nn.functional.cross_entropy(model(*clicks(BATCH)), torch.arange(BATCH))
            (loss / MICRO_BATCHES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
