"""Fine-tune a chat model on packed chats, with the loss on the assistant's answers only."""

import common
import datasets
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import hfcollate as hc


def sums_in_words():
    """Short chats whose answers follow a pattern, so that a few steps lower the loss."""

    def exchange(first, second):
        return [
            {"role": "user", "content": f"What is {first} plus {second}?"},
            {"role": "assistant", "content": f"Let me count: {first + second}. Ask me another!"},
        ]

    chats = [exchange(a, b) + (exchange(b, a + b) if (a + b) % 3 == 0 else []) for a in range(12) for b in range(12)]
    return datasets.Dataset.from_dict({"messages": chats})


def main(argv=None):
    parser = common.make_parser(__doc__, steps=6, column="messages", model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=256, help="tokens in a packed row (default: 256)")
    args = parser.parse_args(argv)
    set_seed(0)

    # TokenizeChat also finds ShareGPT's column, `conversations`.
    chats = common.load_file(args.data, args.column, required=False) if args.data else sums_in_words()
    tok = common.pretrained(AutoTokenizer, args.model)
    rows = hc.apply(chats, hc.TokenizeChat(tok, args.column, max_length=args.length), hc.Pack(tok, args.length))

    labels = rows[0]["labels"]
    print(f"Packed {sum(map(len, rows['seq_lengths'])):,} chats into {len(rows):,} rows.")
    print(f"The first row's targets: {tok.decode([label for label in labels if label != -100])!r}")

    model = common.pretrained(AutoModelForCausalLM, args.model, dtype="float32")
    collator = hc.DataCollatorForCausalLM(tok, model=model)
    return common.train(model, rows, collator, args, batch_size=1, learning_rate=1e-4)


if __name__ == "__main__":
    common.run(main)
