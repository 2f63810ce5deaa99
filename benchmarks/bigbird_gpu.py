"""Training speed on a GPU, in tokens a second: transformers' BigBird, dense BERT, and BERT under a new plan each batch.

Models are base size, in bf16, without attention dropout. Batches are synthetic, and come from the collator through
workers and pinned memory. Compiling takes most of the run, which lasts several minutes.

--smoke runs tiny models forward only, on any device. It shows that the script works, and its figures mean nothing.
"""

import argparse
import itertools
import sys
import time

import numpy as np
import torch
from accelerate.utils import send_to_device
from reference_bigbird import synthetic_rows
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer

import hfcollate as hc

BIGBIRD, DENSE = "transformers' BigBird, block 64", "Dense BERT"
# A name; its plan's block, its tile, whether each layer has its own mask; and its target against BigBird.
FLEX = {
    "Flex, block 64": (64, 128, False, 3),
    "Flex, block 64, tiles of 64": (64, 64, False, 3),
    "Flex, block 128": (128, 128, False, 4),
    "Flex, block 128, a mask for each layer": (128, 128, True, None),
}
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
WARM_UP = 3


def build(name, tok, length, smoke):
    options = {"max_position_embeddings": length, "attention_probs_dropout_prob": 0.0}
    options |= TINY | {"vocab_size": 128} if smoke else {"vocab_size": len(tok)}
    attention = "flex_attention" if name in FLEX else "sdpa" if name == DENSE else "eager"
    config = AutoConfig.for_model("big_bird" if name == BIGBIRD else "bert", attn_implementation=attention, **options)
    model = AutoModelForMaskedLM.from_config(config)
    if name not in FLEX:
        return model, hc.DataCollatorForBigBird(tok, model=model)
    block, tile, per_layer, _ = FLEX[name]
    plan = hc.BlockPlan(config.num_hidden_layers, config.num_attention_heads, block)
    if per_layer:
        plan.attach(model)
    return model, hc.DataCollatorForBigBird(tok, model=model, plan=plan, flex_tile=tile)


def measure(name, tok, rows, length, steps, smoke):
    """Tokens a second, and how many graphs were compiled after the warm-up."""
    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    torch.compiler.reset()  # or the last case's shapes would make this one's dynamic
    model, collator = build(name, tok, length, smoke)
    model.to(device).train(not smoke)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=gpu)
    data = synthetic_rows(np.random.default_rng(0), rows * (WARM_UP + steps), length, model.config.vocab_size)
    batches = iter(DataLoader(data, rows, collate_fn=collator, num_workers=2 * gpu, pin_memory=gpu))

    def run(count):
        for batch in itertools.islice(batches, count):
            with torch.autocast(device.type, torch.bfloat16, enabled=gpu), torch.set_grad_enabled(not smoke):
                loss = model(**send_to_device(batch, device, non_blocking=True)).loss
            if not smoke:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        if not torch.isfinite(loss):  # reading it also waits for the GPU
            raise ArithmeticError(f"the loss is {loss.item()}")

    # On an H100 the one default kernel of the backward pass needs tiles of 128; only autotuning has others.
    with inductor_config.patch(max_autotune=gpu and collator.flex_tile < 128):
        run(WARM_UP)
        graphs, start = counters["stats"]["unique_graphs"], time.perf_counter()
        run(steps)
    return rows * length * steps / (time.perf_counter() - start), counters["stats"]["unique_graphs"] - graphs


def verdict(name, speeds):
    target = FLEX[name][3] if name in FLEX else None
    if target is None or not {BIGBIRD, DENSE} <= speeds.keys():
        return ""
    beats_dense = FLEX[name][0] == 128
    met = speeds[name] >= target * speeds[BIGBIRD] and (not beats_dense or speeds[name] > speeds[DENSE])
    return f"{target}×" + " and ahead of dense" * beats_dense + ("" if met else ", not met")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="timed steps in each case (default: 20)")
    parser.add_argument("--smoke", action="store_true", help="tiny models, forward only, on any device")
    args = parser.parse_args(argv)
    if not args.smoke and not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU. --smoke checks the script without one.")
    tok, failures = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased"), []
    print("| Batch | Model | Tokens a second | Against BigBird | Recompiled | Target |\n|---|---|---|---|---|---|")
    for rows, length in [(1, 1024)] if args.smoke else [(4, 4096), (1, 16384)]:
        speeds = {}
        for name in (BIGBIRD, DENSE, *FLEX):
            try:
                speeds[name], graphs = measure(name, tok, rows, length, args.steps, args.smoke)
            except RuntimeError as error:  # out of memory, or no kernel: the other cases still count
                failures.append(f"{name}, {rows} × {length:,}: {error}")
                continue
            ratio = f"{speeds[name] / speeds[BIGBIRD]:.1f}×" if BIGBIRD in speeds else ""
            cells = f"{speeds[name]:,.0f} | {ratio} | {graphs} | {'' if args.smoke else verdict(name, speeds)}"
            print(f"| {rows} × {length:,} | {name} | {cells} |", flush=True)
    if failures:
        sys.exit("\n\n".join(failures))


if __name__ == "__main__":
    main()
