"""Fine-tune word vectors in a text classifier, and write them out again.

    python examples/word_vectors.py glove.txt train.csv test.csv tuned.txt

Each CSV file has a header, then a text and its label on every line.
"""

import csv
import itertools
import re
import sys

import torch

import rowmill as rm


def read_examples(path):
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))[1:]
    return [(re.findall(r"\w+", text.lower()), label) for text, label in rows]


def main(vectors_path, train_path, test_path, out_path):
    torch.manual_seed(0)
    train, test = read_examples(train_path), read_examples(test_path)
    vocab = sorted({word for words, _ in train + test for word in words})
    rows = {word: row for row, word in enumerate(vocab)}
    classes = {label: n for n, label in enumerate(sorted({label for _, label in train + test}))}

    def collate(examples):
        bags = [[rows[word] for word in words] for words, _ in examples]
        ids = torch.tensor([row for bag in bags for row in bag], dtype=torch.int64)
        offsets = torch.tensor([0, *itertools.accumulate(map(len, bags))][:-1])
        return ids, offsets, torch.tensor([classes[label] for _, label in examples])

    vectors = rm.read_vectors(vectors_path, vocab=vocab)  # words that it lacks get random rows
    bag = rm.EmbeddingBag.from_pretrained(vectors.weights, freeze=False, sparse=True)
    head = torch.nn.Linear(bag.embedding_dim, len(classes))
    optimizer = rm.optim.AdagradW([bag.weight, *head.parameters()], lr=0.05, weight_decay=1e-4)
    loader = torch.utils.data.DataLoader(train, 64, shuffle=True, collate_fn=collate)

    for epoch in range(1, 6):
        for ids, offsets, labels in loader:
            torch.nn.functional.cross_entropy(head(bag(ids, offsets)), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.inference_mode():
            ids, offsets, labels = collate(test)
            accuracy = (head(bag(ids, offsets)).argmax(1) == labels).float().mean()
        print(f"epoch {epoch}: accuracy {accuracy:.3f}")
    rm.write_vectors(out_path, vectors.tokens, bag.weight)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
