"""Real tokens trained a second through `Trainer` on short documents: stock padding beside our packing."""

import copy
import tempfile

import harness
import torch
import transformers

import hfcollate as hc

LENGTH = 256
DOCUMENTS_A_STEP = 16


def trainer_for(model, rows, collator, batch_size, folder, **options):
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=batch_size,
        learning_rate=2e-3,
        save_strategy="no",
        disable_tqdm=True,
        bf16=torch.cuda.is_available(),
        dataloader_pin_memory=torch.cuda.is_available(),
        **options,
    )
    trainer = transformers.Trainer(copy.deepcopy(model), arguments, collator, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


@torch.no_grad()
def mean_loss(model, rows, collator):
    total = targets = 0
    for batch in torch.utils.data.DataLoader(rows, 4, collate_fn=collator):
        count = (batch["labels"][:, 1:] != -100).sum().item()
        on_device = {key: value.to(model.device) if torch.is_tensor(value) else value for key, value in batch.items()}
        total, targets = total + model.eval()(**on_device).loss.item() * count, targets + count
    return total / targets


def main():
    parser = harness.corpus_parser(__doc__)
    parser.add_argument("--documents", type=int, default=320, help="how many to train on (default: 320)")
    parser.add_argument("--width", type=int, default=128, help="the Llama model's hidden size (default: 128)")
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()
    tok = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    texts = harness.load_corpus(args.corpus).shuffle(seed=0).select(range(args.documents + 64))
    documents = hc.apply(texts, hc.Tokenize(tok, max_length=LENGTH))
    held_out, documents = documents.select(range(64)), documents.select(range(64, len(documents)))
    tokens = sum(map(len, documents["input_ids"]))

    transformers.set_seed(0)
    sizes = {"hidden_size": args.width, "intermediate_size": 4 * args.width, "num_hidden_layers": args.layers}
    config = transformers.LlamaConfig(vocab_size=len(tok), num_attention_heads=args.width // 64, **sizes)
    model = transformers.LlamaForCausalLM(config)
    stock = transformers.DataCollatorForLanguageModeling(tok, mlm=False)
    ours = hc.DataCollatorForCausalLM(tok, model=model)
    packed = hc.apply(documents, hc.Pack(tok, LENGTH))
    setups = {  # about as many documents in each step
        "Stock padding": (documents, stock, DOCUMENTS_A_STEP, {}),
        "Stock, `group_by_length`": (
            documents,
            stock,
            DOCUMENTS_A_STEP,
            {"train_sampling_strategy": "group_by_length"},
        ),
        "`Pack`": (hc.live(packed), ours, round(DOCUMENTS_A_STEP * len(packed) / len(documents)), {}),
    }
    print(
        f"{len(documents):,} documents, {tokens:,} tokens, on {'a GPU' if torch.cuda.is_available() else 'the CPU'}\n"
    )
    print("| Batches | Steps | Real tokens a second | Held-out loss after |\n|---|---|---|---|")
    for name, (rows, collator, batch_size, options) in setups.items():
        with tempfile.TemporaryDirectory() as folder:
            trainer = trainer_for(model, rows, collator, batch_size, folder, **options)
            elapsed, result = harness.seconds(trainer.train)
        loss = mean_loss(trainer.model, held_out, stock)
        print(f"| {name} | {result.global_step} | {tokens / elapsed:,.0f} | {loss:.3f} |", flush=True)
    loss = mean_loss(trainer.model, hc.apply(held_out, hc.Pack(tok, LENGTH)), ours)
    print(f"\nThe last model's loss on the same documents packed: {loss:.3f}")


if __name__ == "__main__":
    main()
