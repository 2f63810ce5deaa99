"""Each step as a user would write it for `map`, where no library has it. Each takes a batch and gives a batch."""

import random

import numpy as np


def windows(batch, length):
    pieces = [(row, start) for row, ids in enumerate(batch["input_ids"]) for start in range(0, len(ids), length)]
    found = {name: [values[row] for row, _ in pieces] for name, values in batch.items()}
    return found | {"input_ids": [batch["input_ids"][row][start : start + length] for row, start in pieces]}


def crops(batch, length):
    starts = [random.randrange(max(len(ids) - length, 0) + 1) for ids in batch["input_ids"]]
    rows = zip(batch["input_ids"], starts, strict=True)
    return {
        "input_ids": [[ids[0], *ids[start + 1 : start + length - 1][: len(ids) - 2], ids[-1]] for ids, start in rows]
    }


def masks(batch, mask_id, size):
    inputs, labels = [], []
    for row in batch["input_ids"]:
        ids, draws = np.array(row), np.random.random(len(row))
        draws[[0, -1]] = 1
        labels.append(np.where(draws < 0.15, ids, -100))
        ids[draws < 0.135] = np.random.randint(size, size=np.count_nonzero(draws < 0.135))
        ids[draws < 0.12] = mask_id
        inputs.append(ids)
    return {"input_ids": inputs, "labels": labels}


def replace_lm_views(batch, reference):
    rows = [reference.views(ids, [0] * len(ids)) for ids in batch["input_ids"]]
    return {name: [row[name] for row in rows] for name in rows[0] if name.endswith(("input_ids", "labels"))}


def sentence_pairs(batch, length, stop_id):
    documents, found = [ids[1:-1] for ids in batch["input_ids"]], []
    first_id, last_id = batch["input_ids"][0][0], batch["input_ids"][0][-1]
    for ids in documents:
        for start in range(0, len(ids) - 1, length - 3):
            piece = ids[start : start + length - 3]
            cut = random.choice([place + 1 for place, token in enumerate(piece[:-1]) if token == stop_id] or [1])
            swapped = random.random() < 0.5
            second = random.choice(documents)[: len(piece) - cut] if swapped else piece[cut:]
            row = [first_id, *piece[:cut], last_id, *second, last_id]
            found.append((row, [0] * (cut + 2) + [1] * (len(second) + 1), int(swapped)))
    names = "input_ids", "token_type_ids", "next_sentence_label"
    return dict(zip(names, map(list, zip(*found, strict=True)), strict=True))


def corrupted_spans(batch, reference):
    rows = [np.array(ids[:-1]) for ids in batch["input_ids"]]
    pairs = [(ids, reference.noise_mask(len(ids))) for ids in rows]
    return {
        "input_ids": [reference.collapse(ids, noise) for ids, noise in pairs],
        "labels": [reference.collapse(ids, ~noise) for ids, noise in pairs],
    }


def infilled(batch, markers):
    (prefix, suffix, middle), found = markers, []
    for ids in batch["input_ids"]:
        if random.random() < 0.5:
            first, second = sorted(random.randrange(len(ids)) for _ in range(2))
            ids = [prefix, *ids[:first], suffix, *ids[second:-1], middle, *ids[first:second], ids[-1]]
        found.append(ids)
    return {"input_ids": found}


def completions(batch, tok):
    prompts = tok(batch["prompt"])["input_ids"]
    whole = tok([a + b + tok.eos_token for a, b in zip(batch["prompt"], batch["completion"], strict=True)])["input_ids"]
    labels = [[-100] * len(prompt) + ids[len(prompt) :] for prompt, ids in zip(prompts, whole, strict=True)]
    return {"input_ids": whole, "labels": labels}


def swapped_responses(batch):
    names = "input_ids", "token_type_ids", "labels"
    starts = [mask["prefix_lengths"][0] for mask in batch["attention_mask"]]
    others = random.sample(range(len(starts)), len(starts))
    found = {"label": [1] * len(starts) + [0] * len(starts), "prefix_lengths": starts * 2}
    for name in names:
        rows = batch[name]
        found[name] = rows + [
            rows[row][: starts[row]] + rows[other][starts[other] :] for row, other in enumerate(others)
        ]
    return found
