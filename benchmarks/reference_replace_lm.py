"""SimLM's ReplaceLM collator in plain Python, as its authors describe it: it tokenizes and masks each batch.

It keeps the original's ways, such as budgets that count the special tokens, so that tests can tell what differs.
"""

import random

import torch


class ReplaceLMCollator:
    def __init__(self, tok, max_length=144, encoder_rate=0.3, decoder_rate=0.5, all_mask=False, seed=0):
        self.tok, self.max_length, self.all_mask = tok, max_length, all_mask
        self.encoder_rate = encoder_rate
        self.extra_rate = max(decoder_rate - encoder_rate, 0) / (1 - encoder_rate)
        self.special_ids, self.frame = set(tok.all_special_ids), (tok.cls_token, tok.sep_token)
        self.mask_id, self.size = tok.mask_token_id, len(tok)
        self.random = random.Random(seed)

    def __call__(self, rows):
        texts = [[row[name] for row in rows] for name in ("title", "contents") if name in rows[0]]
        encoded = self.tok(*texts, max_length=self.max_length, truncation=True, return_token_type_ids=True)
        width = max(map(len, encoded["input_ids"]))
        batch = {}
        for ids, types in zip(encoded["input_ids"], encoded["token_type_ids"], strict=True):
            for key, values in self.views(ids, types).items():
                fill = -100 if key.endswith("labels") else self.tok.pad_token_id if key.endswith("input_ids") else 0
                batch.setdefault(key, []).append(values + [fill] * (width - len(ids)))
        return {key: torch.tensor(values) for key, values in batch.items()}

    def views(self, ids, types):
        words = self.words(ids)
        ordinary = {place for place, token in enumerate(ids) if token not in self.special_ids}
        inner = self.draw(words, len(ids), self.encoder_rate) & ordinary
        encoder = decoder = self.corrupt(ids, inner)
        if self.extra_rate > 1e-4:
            decoder = self.corrupt(ids, inner | self.draw(words, len(ids), self.extra_rate) & ordinary)
        row = {"labels": [token if place in ordinary else -100 for place, token in enumerate(ids)]}
        for side, (inputs, labels) in (("enc", encoder), ("dec", decoder)):
            row |= {f"{side}_input_ids": inputs, f"{side}_labels": labels}
            row |= {f"{side}_attention_mask": [1] * len(ids), f"{side}_token_type_ids": types}
        return row

    def words(self, ids):
        found = []
        for place, token in enumerate(self.tok.convert_ids_to_tokens(ids)):
            if found and token.startswith("##"):
                found[-1].append(place)
            elif token not in self.frame:
                found.append([place])
        return found

    def draw(self, words, length, rate):
        budget, chosen = min(512, max(1, round(length * rate))), set()
        for word in self.random.sample(words, len(words)):
            if len(chosen) == budget:
                break
            if len(chosen) + len(word) <= budget:
                chosen.update(word)
        return chosen

    def corrupt(self, ids, chosen):
        inputs, labels = list(ids), [-100] * len(ids)
        for place in chosen:
            labels[place] = ids[place]
            draw = 0 if self.all_mask else self.random.random()
            if draw < 0.8:
                inputs[place] = self.mask_id
            elif draw < 0.9:
                inputs[place] = self.random.randrange(self.size)
        return inputs, labels
