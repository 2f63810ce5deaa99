"""Turn raw text into packed rows, and train a masked language model on them with new masks in each epoch."""

import common
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertConfig, BertForMaskedLM, set_seed

import hfcollate as hc


def main(argv=None):
    parser = common.make_parser(__doc__, steps=48)
    parser.add_argument("--length", type=int, default=128, help="tokens in a packed row (default: 128)")
    parser.add_argument("--unit", choices=["word", "token"], default="word", help="what is masked (default: word)")
    parser.add_argument("--stored", action="store_true", help="draw the masks once, and use them in every epoch")
    args = parser.parse_args(argv)
    set_seed(0)

    texts = common.load_text(args)
    tok = common.pretrained(AutoTokenizer, args.model or "google-bert/bert-base-uncased")
    rows = hc.apply(texts, hc.Tokenize(tok, args.column), hc.Pack(tok, args.length))
    rows = (hc.apply if args.stored else hc.live)(rows, hc.Mask(tok, unit=args.unit))
    print(f"Packed {len(texts):,} documents into {len(rows):,} rows. The first, masked:")
    print(tok.decode(rows[0]["input_ids"]))

    if args.model:
        model = common.pretrained(AutoModelForMaskedLM, args.model, dtype="float32")
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = BertForMaskedLM(BertConfig(max_position_embeddings=args.length, **sizes))
    # Trainer would leave it to the model to divide by the gradient accumulation steps, and BERT doesn't.
    model.accepts_loss_kwargs = False

    collator = hc.DataCollatorForMaskedLM(tok, model=model)
    return common.train(model, rows, collator, args, batch_size=4, learning_rate=5e-5 if args.model else 5e-3)


if __name__ == "__main__":
    common.run(main)
