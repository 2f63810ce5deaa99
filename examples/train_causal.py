"""Turn raw text into packed rows, and train a causal language model on them."""

import time

import common
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, set_seed

import hfcollate as hc


def main(argv=None):
    parser = common.make_parser(__doc__, steps=48)
    parser.add_argument("--length", type=int, default=128, help="tokens in a packed row (default: 128)")
    args = parser.parse_args(argv)
    set_seed(0)

    texts = common.load_text(args)
    tok = common.pretrained(AutoTokenizer, args.model or "openai-community/gpt2")

    start = time.perf_counter()
    rows = hc.apply(texts, hc.Tokenize(tok, args.column, eos=True), hc.Pack(tok, args.length))
    elapsed = time.perf_counter() - start
    tokens = sum(map(sum, rows["seq_lengths"]))
    print(
        f"Packed {len(texts):,} documents ({tokens:,} tokens) into {len(rows):,} rows, "
        f"{tokens / len(rows) / args.length:.1%} full, in {elapsed:.2f} s: {tokens / elapsed:,.0f} tokens a second, "
        "set-up included."
    )

    if args.model:
        model = common.pretrained(AutoModelForCausalLM, args.model, dtype="float32")
    else:
        model = GPT2LMHeadModel(GPT2Config(n_positions=args.length, n_embd=64, n_layer=2, n_head=2))
    collator = hc.DataCollatorForCausalLM(tok, model=model)
    return common.train(model, rows, collator, args, batch_size=4, learning_rate=5e-5 if args.model else 5e-3)


if __name__ == "__main__":
    common.run(main)
