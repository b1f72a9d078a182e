"""A two-tower recommender on made-up clicks, with gradient accumulation and clipping.

Both towers read the item table, and it still gets one update a step. The loss is the one that
`rowmill train --task retrieval` uses.
"""

import torch

import rowmill as rm

USERS, ITEMS, GENRES, DIM = 2000, 1000, 20, 32
BATCH, MICRO_BATCHES, NEGATIVES, TEMPERATURE = 128, 4, 256, 0.1
# Item i is of genre i % GENRES. Within a genre, the first items are the most popular.
POPULARITY = 1 / (torch.arange(ITEMS) // GENRES + 1.0)


def clicks(count):
    """Each user keeps to one genre. Returns users, five items that each saw, and the next item."""
    users = torch.randint(USERS, (count,))
    places = torch.multinomial(POPULARITY[::GENRES], count * 6, replacement=True).view(count, 6)
    items = places * GENRES + users[:, None] % GENRES
    return users, items[:, :5], items[:, 5]


class TwoTowers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        items = rm.Table(ITEMS, DIM, pooling="mean", features=["history", "item"])
        self.tables = rm.Tables({"user": rm.Table(USERS, DIM), "item": items})
        for name in ("user", "item"):
            torch.nn.init.normal_(self.tables.weight(name), std=0.05)
        self.user_layer = torch.nn.Linear(2 * DIM, DIM)

    def users(self, users, history):
        batch = {"user": users, "history": history}
        return self.user_layer(self.tables(batch, features=["user", "history"]))

    def items(self, items):
        return self.tables({"item": items}, features=["item"])

    def forward(self, users, history, clicked):
        """The loss, against negatives that the batch shares."""
        negatives = torch.multinomial(POPULARITY, NEGATIVES, replacement=True)
        # Popular items are drawn more often. Without this correction they would be marked down.
        log_q = (NEGATIVES * POPULARITY / POPULARITY.sum()).log()
        return rm.sampled_softmax(
            self.users(users, history),
            self.items(clicked),
            self.items(negatives),
            temperature=TEMPERATURE,
            positive_bias=-log_q[clicked],
            negative_bias=-log_q[negatives],
        )


@torch.inference_mode()
def recall(model):
    """How often the next item is among the top 20 of the whole catalogue."""
    users, history, clicked = clicks(1000)
    catalogue = torch.nn.functional.normalize(model.items(torch.arange(ITEMS)))
    best = (model.users(users, history) @ catalogue.t()).topk(20).indices
    return (best == clicked[:, None]).any(1).float().mean()


def main():
    torch.manual_seed(0)
    model = TwoTowers()
    optimizer = rm.optim.AdagradW(model.parameters(), lr=0.02, weight_decay=0.01)
    print(f"the most popular items: recall@20 {POPULARITY[:20].sum() / POPULARITY.sum():.3f}")
    for step in range(51):
        if step % 10 == 0:
            print(f"step {step}: recall@20 {recall(model):.3f}")
        for _ in range(MICRO_BATCHES):
            (model(*clicks(BATCH)) / MICRO_BATCHES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
