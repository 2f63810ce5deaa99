"""PaddleNLP's BigBird batches in plain Python: what the tests compare with, and what the benchmark times."""

import numpy as np


def legal_blocks(query, blocks, window, global_blocks):
    """The key blocks that an inner query block may pick."""
    inner = list(range((global_blocks + 1) // 2, blocks - global_blocks // 2))
    place = inner.index(query)
    near = {inner[(place + step) % len(inner)] for step in range(-(window // 2), window // 2 + 1)}
    return set(inner) - near


def draw_plan(random, length, layers=12, heads=12, block_size=16, window=3, global_blocks=2, random_blocks=3):
    """`rand_mask_idx_list` by the original's method: shuffle all blocks for each query, and keep the first legal."""
    blocks = length // block_size
    queries = range((global_blocks + 1) // 2, blocks - global_blocks // 2)
    legal = [legal_blocks(query, blocks, window, global_blocks) for query in queries]
    everything, keys = np.arange(blocks), []
    for _ in range(layers * heads):
        for choices in legal:
            wanted = len(keys) + random_blocks
            for block in random.permutation(everything):
                if len(keys) == wanted:
                    break
                if block in choices:
                    keys.append(block)
    keys = np.array(keys, np.int64).reshape(layers, -1)
    owners = np.arange(heads).repeat(len(queries) * random_blocks)
    return np.stack(np.broadcast_arrays(owners, keys), axis=-1)


def visible_pairs(picks, documents, width, heads, block_size, window, global_blocks):
    """Whether a query token sees a key token, [rows, heads, width, width], for rows with padding on the right.

    `picks` is one layer of a plan, and `documents` lists the lengths in each row. Padding sees only itself.
    """
    blocks = width // block_size
    inner = list(range((global_blocks + 1) // 2, blocks - global_blocks // 2))
    chosen = np.asarray(picks)[:, 1].reshape(heads, len(inner), -1)
    planned = np.zeros((heads, width, width), bool)
    for head, query, key in np.ndindex(heads, blocks, blocks):
        fixed = query not in inner or key not in inner or abs(query - key) <= window // 2
        if fixed or key in chosen[head, inner.index(query)]:
            planned[head, query * block_size : (query + 1) * block_size, key * block_size : (key + 1) * block_size] = 1
    together = np.tile(np.eye(width, dtype=bool), (len(documents), 1, 1, 1))
    for row, lengths in enumerate(documents):
        for end, length in zip(np.cumsum(lengths), lengths, strict=True):
            together[row, 0, end - length : end, end - length : end] = True
    return planned & together


def pretraining_row(random, ids, word_starts, tok, length, rate=0.15, most=75):
    """Crop, mask whole words, frame and pad one text. Gives ids, and `most` positions, true ids and weights."""
    start = random.integers(max(len(ids) - length + 2, 0) + 1)
    words = []
    for token in ids[start : start + length - 2]:
        if word_starts[token]:
            words.append([token])
        elif words:
            words[-1].append(token)
    row = [tok.cls_token_id, *(token for word in words for token in word), tok.sep_token_id]
    firsts = np.cumsum([1, *map(len, words)]).tolist()
    drawn = random.permutation(len(words))[: min(most, max(1, round(rate * len(words))))]
    positions = []
    for word in drawn:
        if len(positions) + len(words[word]) > most:
            break
        positions += range(firsts[word], firsts[word + 1])
    positions.sort()
    truth, mask_id, size = [row[position] for position in positions], tok.mask_token_id, len(word_starts)
    for position, draw in zip(positions, random.random(len(positions)), strict=True):
        if draw < 0.9:
            row[position] = mask_id if draw < 0.8 else random.integers(size)
    fillers = [0] * (most - len(positions))
    return row + [0] * (length - len(row)), positions + fillers, truth + fillers, [1] * len(positions) + fillers


def pretraining_batch(rows):
    """Stack what `pretraining_row` gave. The fillers stay, and the scale counts them."""
    width = len(rows[0][0])
    positions = [number * width + column for number, row in enumerate(rows) for column in row[1]]
    return {
        "input_ids": np.array([row[0] for row in rows], np.int32),
        "masked_lm_positions": np.array(positions, np.int32),
        "masked_lm_ids": np.array([[token] for row in rows for token in row[2]], np.int64),
        "masked_lm_weights": np.array([weight for row in rows for weight in row[3]], np.float32),
        "masked_lm_scale": np.array([len(positions)], np.float32),
    }


def synthetic_rows(random, count, length, vocabulary_size):
    """Masked rows for timing a model without data: uniform ids, with 15% of each row's positions as targets."""
    rows = []
    for ids in random.integers(vocabulary_size, size=(count, length), dtype=np.int32):
        labels = np.full(length, -100, np.int32)
        positions = random.choice(length, int(0.15 * length), replace=False)
        labels[positions] = random.integers(vocabulary_size, size=len(positions))
        rows.append({"input_ids": ids, "labels": labels})
    return rows
