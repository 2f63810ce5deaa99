"""PLATO's data reader as plain Python and NumPy, a row at a time, for the benchmark and the tests to compare with.

It works as the original does, with lists for ids and NumPy slices for masks, and differs only where the original
loses data: a cut text keeps its EOS, and a newest turn that is too long keeps its end.
"""

import numpy as np

BOS, EOS = 1, 2


def context_part(turns, limit, truncate_first_turn, eos):
    """The turns that stay, each with its EOS and its place in the dialogue."""
    kept, used = [], 1
    for place in reversed(range(len(turns))):
        turn, room = turns[place], limit - used - 1
        if len(turn) > room:
            if room > 0 and place == 0 and truncate_first_turn:
                kept.append((place, [*turn[:room], eos]))
            elif room > 0 and not kept:
                kept.append((place, [*turn[-room:], eos]))
            break
        kept.append((place, [*turn, eos]))
        used += len(turn) + 1
    return kept[::-1]


def knowledge_part(items, limit, reverse, bos, eos):
    kept, used = [], 1
    for item in items:
        room = limit - used - 1
        if len(item) > room:
            if room > 0:
                kept.append(item[-room:] if reverse else item[:room])
            break
        kept.append(item)
        used += len(item) + 1
    ids = [token for item in (kept[::-1] if reverse else kept) for token in (*item, eos)]
    return [bos, *ids] if ids else []


def make_row(
    turns,
    response,
    knowledge=(),
    roles=None,
    *,
    max_context_length=128,
    max_response_length=128,
    max_knowledge_length=128,
    truncate_first_turn=False,
    knowledge_first=False,
    reverse_knowledge=False,
    position_style="continuous",
    bos=BOS,
    eos=EOS,
):
    """One row from lists of ids. With None for `response` it is a prompt."""
    roles = [*([(len(turns) - place) % 2 for place in range(len(turns))] if roles is None else roles), 0]
    kept = context_part(turns, max_context_length, truncate_first_turn, eos)
    context = [(bos, 0, 0, len(kept))]  # a token, its type, its role and its turn
    for place, turn in kept:
        context += [(token, 0, roles[place], len(turns) - place) for token in turn]
    known = [(token, 2, 0, 0) for token in knowledge_part(knowledge, max_knowledge_length, reverse_knowledge, bos, eos)]
    prefix = known + context if knowledge_first else context + known
    answer = [bos] if response is None else [bos, *response[: max_response_length - 2], eos]
    tokens = prefix + [(token, 1, roles[len(turns)], 0) for token in answer]

    names = ("input_ids", "token_type_ids", "role_ids", "turn_ids")
    row = dict(zip(names, map(list, zip(*tokens, strict=True)), strict=True))
    row["position_ids"] = list(range(len(tokens)))
    if position_style == "relative":
        counted_down = [max_response_length + len(prefix) - 1 - place for place in range(len(prefix))]
        row["position_ids"] = counted_down + list(range(len(answer)))
    return row | {"prefix_lengths": len(prefix)}


def padded(lists, fill=0):
    width = max(map(len, lists))
    return np.array([values + [fill] * (width - len(values)) for values in lists]).astype("int64")


def attention_mask(rows, slots, unidirectional):
    width = max(len(row["input_ids"]) for row in rows) + slots
    masks = np.zeros((len(rows), width, width))
    for mask, row in zip(masks, rows, strict=True):
        start, end = row["prefix_lengths"] + slots, len(row["input_ids"]) + slots
        if unidirectional:
            mask[:end, :start] = 1.0
            mask[start:end, start:end] = np.tril(np.ones([end - start, end - start]))
        else:
            mask[:end, :end] = 1.0
    return masks.astype("float32")


def column(values):
    return np.array(values).astype("int64").reshape(-1, 1)


def make_batch(rows, latent=False, bow=False, pad_id=0):
    """A batch for generation. A row whose `label` is 0 has no targets."""
    slots = int(latent)
    batch = {"input_ids": padded([row["input_ids"] for row in rows], pad_id)}
    for name in ("token_type_ids", "position_ids", "role_ids", "turn_ids"):
        if name in rows[0]:
            batch[name] = padded([row[name] for row in rows])
    batch["generation_mask"] = attention_mask(rows, slots, unidirectional=True)
    if latent:
        batch["recognition_mask"] = attention_mask(rows, slots, unidirectional=False)

    width = batch["input_ids"].shape[1] + slots
    targets, places, owners = [], [], []
    for number, row in enumerate(rows):
        if row.get("label", 1):
            ids, start = row["input_ids"], row["prefix_lengths"]
            targets += ids[start + 1 :]
            places += [number * width + slots + place for place in range(start, len(ids) - 1)]
            owners += [number] * (len(ids) - start - 1)
    batch |= {"tgt_label": column(targets), "tgt_pos": column(places)}
    if bow:
        batch |= {"bow_label": column(targets), "bow_pos": column(owners)}
    if "label" in rows[0]:
        batch["label"] = column([row["label"] for row in rows])
        batch["label_pos"] = column([n * width + slots + len(row["input_ids"]) - 1 for n, row in enumerate(rows)])
    return batch
