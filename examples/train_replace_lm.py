"""Pretrain a passage encoder for retrieval as SimLM does: through a bottleneck, on replaced tokens."""

import copy

import common
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertConfig, BertForMaskedLM, set_seed

import hfcollate as hc


class SimLM(torch.nn.Module):
    """A generator fills the masks of both views. The encoder and a shallow decoder then restore every token.

    All that the decoder gets from the encoder is the final [CLS] state, which thus has to sum up the passage.
    """

    def __init__(self, encoder, generator, freeze_generator):
        super().__init__()
        self.encoder = encoder
        self.decoder = copy.deepcopy(encoder.bert.encoder.layer[-2:])
        self.generator = generator.requires_grad_(not freeze_generator)
        self.generator_weight = 0.0 if freeze_generator else 0.2

    def train(self, mode=True):
        super().train(mode)
        self.generator.train(mode and self.generator_weight > 0)  # a frozen one gets no dropout
        return self

    def state_dict(self, **options):
        """Tied weights as copies: Trainer can't save shared tensors of a module that isn't a transformers model."""
        return {name: weight.clone() for name, weight in super().state_dict(**options).items()}

    # Trainer keeps the stored columns that are named here. Without **kwargs it also divides the loss by the
    # gradient accumulation steps itself.
    def forward(
        self,
        enc_input_ids,
        enc_attention_mask,
        enc_token_type_ids,
        enc_labels,
        dec_input_ids,
        dec_attention_mask,
        dec_token_type_ids,
        dec_labels,
        labels,
    ):
        enc_ids, enc_generator_loss = self.fill(enc_input_ids, enc_attention_mask, enc_token_type_ids, enc_labels)
        dec_ids, dec_generator_loss = self.fill(dec_input_ids, dec_attention_mask, dec_token_type_ids, dec_labels)

        bert = self.encoder.bert
        encoded = bert(enc_ids, attention_mask=enc_attention_mask, token_type_ids=enc_token_type_ids).last_hidden_state
        embedded = bert.embeddings(input_ids=dec_ids, token_type_ids=dec_token_type_ids)
        decoded = torch.cat([encoded[:, :1], embedded[:, 1:]], dim=1)
        hidden_keys = (1 - dec_attention_mask[:, None, None].to(decoded.dtype)) * torch.finfo(decoded.dtype).min
        for layer in self.decoder:
            decoded = layer(decoded, hidden_keys)

        targets = labels >= 0
        loss = sum(cross_entropy(self.encoder.cls(states[targets]), labels[targets]) for states in (encoded, decoded))
        return {"loss": loss + self.generator_weight * (enc_generator_loss + dec_generator_loss) / 2}

    def fill(self, ids, attention_mask, token_type_ids, labels):
        """The view with the generator's samples at its targets, and the generator's loss."""
        targets = labels >= 0
        logits = self.generator(ids, attention_mask=attention_mask, token_type_ids=token_type_ids).logits[targets]
        samples = torch.distributions.Categorical(logits=logits.detach().float()).sample()
        return ids.masked_scatter(targets, samples), cross_entropy(logits, labels[targets])


def small_bert(tok, length, width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    return BertForMaskedLM(
        BertConfig(vocab_size=len(tok), max_position_embeddings=length, num_attention_heads=2, **sizes)
    )


def main(argv=None):
    parser = common.make_parser(__doc__, steps=36)
    parser.add_argument("--title", help="a column of titles, which some rows may lack")
    parser.add_argument("--length", type=int, default=64, help="tokens in a passage (default: 64; SimLM's is 144)")
    parser.add_argument("--generator", help="a pretrained masked model to freeze (default: train a small new one)")
    parser.add_argument("--stored", action="store_true", help="draw the masks once, and use them in every epoch")
    args = parser.parse_args(argv)
    set_seed(0)

    texts = common.load_text(args, args.title)
    tok = common.pretrained(AutoTokenizer, args.model or "google-bert/bert-base-uncased")
    if args.title:
        rows = hc.apply(texts, hc.Tokenize(tok, args.title, pair=args.column, max_length=args.length))
        rows = rows.filter(lambda ids: not set(ids) <= {*tok.all_special_ids}, input_columns="input_ids")
    else:
        rows = hc.apply(texts, hc.Tokenize(tok, args.column), hc.Window(tok, args.length))
    rows = (hc.apply if args.stored else hc.live)(rows, hc.ReplaceLMMask(tok, replace=(1, 0, 0)))
    for side in ("enc", "dec"):
        print(f"{side}oder's view: {tok.decode(rows[0][f'{side}_input_ids'])}")

    encoder, generator = (
        common.pretrained(AutoModelForMaskedLM, name, dtype="float32") if name else small_bert(tok, args.length, *size)
        for name, size in ((args.model, (64, 3)), (args.generator, (32, 1)))
    )
    if not isinstance(encoder, BertForMaskedLM) or encoder.config.vocab_size != generator.config.vocab_size:
        parser.error("--model must be a BERT, and --generator must have the same vocabulary")
    model = SimLM(encoder, generator, freeze_generator=bool(args.generator))
    collator = hc.DataCollatorForReplaceLM(tok)
    return common.train(model, rows, collator, args, batch_size=4, learning_rate=5e-5 if args.model else 5e-3)


if __name__ == "__main__":
    common.run(main)
