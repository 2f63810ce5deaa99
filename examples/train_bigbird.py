"""Pretrain transformers' BigBird on long documents, or teach it to classify them.

With --flex a stock BERT takes its place, and follows a new sparse plan in each batch. Training that needs a GPU;
on a CPU, where FlexAttention has no backward pass, the model is only evaluated.
"""

import sys
import tempfile
from pydoc_data.topics import topics

import common
import datasets
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, Trainer, TrainingArguments, set_seed

import hfcollate as hc

BLOCK = {"bigbird": 16, "flex": 64}


def main(argv=None):
    parser = common.make_parser(__doc__, steps=24)
    parser.add_argument("--task", choices=["pretrain", "classify"], default="pretrain")
    parser.add_argument("--label", default="label", help="the column of --data that holds the class (default: label)")
    parser.add_argument("--flex", action="store_true", help="a stock BERT under a BlockPlan, with FlexAttention")
    parser.add_argument("--length", type=int, help="tokens in a row (default: 256 to 4,096, by model and device)")
    args = parser.parse_args(argv)
    set_seed(0)
    gpu = torch.cuda.is_available()
    args.length = args.length or (1024 if args.model else 256 if not args.flex else 4096 if gpu else 512)

    tok = common.pretrained(AutoTokenizer, args.model or "google-bert/bert-base-uncased")
    texts = common.load_text(args) if args.data else manual_pages(args)
    if args.task == "classify":
        texts = with_classes(texts, args)
        model = load_model("AutoModelForSequenceClassification", tok, args, texts.features["label"].num_classes)
    else:
        model = load_model("AutoModelForPreTraining", tok, args)
    length = min(args.length, model.config.max_position_embeddings)

    documents = hc.apply(texts, hc.Tokenize(tok, args.column))
    if args.task == "classify":
        rows = hc.live(documents, hc.Crop(tok, length))
    else:
        rows = hc.live(hc.apply(documents, hc.SentencePairs(tok, length)), hc.Mask(tok, unit="word"))
    print(f"{len(texts):,} documents gave {len(rows):,} rows of up to {length:,} tokens.")

    learning_rate = 5e-5 if args.model else 2e-3
    if not args.flex:
        collator = hc.DataCollatorForBigBird(tok, model=model)
        trainer = common.train(model, rows, collator, args, batch_size=4, learning_rate=learning_rate)
        print(f"The model's attention is {getattr(model.base_model, 'attention_type', 'full')}.")
        return trainer

    plan = hc.BlockPlan(model.config.num_hidden_layers, model.config.num_attention_heads, BLOCK["flex"])
    plan.attach(model)
    # One shape for all batches, so that FlexAttention compiles once.
    collator = hc.DataCollatorForBigBird(tok, model=model, plan=plan, padding="max_length", max_length=length)
    if not gpu:
        return evaluate(model, rows, collator, args)
    if torch.cuda.device_count() > 1 and not torch.distributed.is_torchelastic_launched():
        sys.exit("DataParallel can't split a BlockMask. Start this with torchrun, or set CUDA_VISIBLE_DEVICES=0.")
    loading = {"dataloader_drop_last": True, "dataloader_num_workers": 2, "dataloader_pin_memory": True}
    return common.train(model, rows, collator, args, batch_size=4, learning_rate=learning_rate, bf16=True, **loading)


def manual_pages(args):
    """The pages of Python's own manual. A page's class is whether it speaks of methods."""
    pages = list(topics.values())
    return datasets.Dataset.from_dict({args.column: pages, args.label: ["method" in page for page in pages]})


def with_classes(texts, args):
    if args.label not in texts.column_names:
        sys.exit(f"--task classify needs the column {args.label!r}, and {args.data} has {texts.column_names}.")
    texts = texts.select_columns([args.column, args.label]).rename_columns({args.label: "label"})
    if {None, ""} & set(texts.unique("label")):
        sys.exit(f"The column {args.label!r} has empty cells. Fill them, or remove those rows.")
    return texts if hasattr(texts.features["label"], "names") else texts.class_encode_column("label")


def load_model(auto_class, tok, args, classes=2):
    auto = getattr(transformers, auto_class)
    options = {"num_labels": classes}
    if args.flex:  # FlexAttention has no dropout
        options |= {"attn_implementation": "flex_attention", "attention_probs_dropout_prob": 0.0}
    if args.model:
        return common.pretrained(auto, args.model, dtype="float32", **options)
    options |= {"vocab_size": len(tok), "max_position_embeddings": args.length + -args.length % 64}
    options |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    if args.flex:
        return auto.from_config(AutoConfig.for_model("bert", **options))
    return auto.from_config(AutoConfig.for_model("big_bird", block_size=BLOCK["bigbird"], **options))


def evaluate(model, rows, collator, args):
    print("There is no GPU, so FlexAttention runs forward only.")
    some = torch.utils.data.Subset(rows, range(min(args.steps, len(rows))))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, per_device_eval_batch_size=1, disable_tqdm=True, use_cpu=True)
        trainer = Trainer(model, arguments, data_collator=collator)
        trainer.evaluate(some)
    return trainer


if __name__ == "__main__":
    common.run(main)
