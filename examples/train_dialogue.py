"""Train a small PLATO: a dialogue model with a discrete latent variable and a bag-of-words loss."""

import itertools

import common
import datasets
import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel, set_seed

import hfcollate as hc


class Plato(nn.Module):
    """One encoder serves twice: it reads a whole dialogue to pick a latent value, then generates from that value."""

    def __init__(self, body, latent_values=8):
        super().__init__()
        words = body.get_input_embeddings()
        self.body = body
        self.query = nn.Parameter(torch.randn(words.embedding_dim) / 50)  # fills the slot while the value is unknown
        self.latents = nn.Parameter(torch.randn(latent_values, words.embedding_dim) / 50)
        self.roles = nn.Embedding.from_pretrained(torch.zeros(2, words.embedding_dim), freeze=False)
        self.recognize = nn.Linear(body.config.hidden_size, latent_values)
        self.next_word = nn.Linear(body.config.hidden_size, words.num_embeddings)
        self.bag_of_words = nn.Linear(body.config.hidden_size, words.num_embeddings)

    def forward(
        self,
        input_ids,
        token_type_ids,
        role_ids,
        generation_mask,
        recognition_mask,
        tgt_label,
        tgt_pos,
        bow_label,
        bow_pos,
    ):
        tokens = self.body.get_input_embeddings()(input_ids) + self.roles(role_ids)

        def read(slot, mask):
            return self.body(
                inputs_embeds=torch.cat([slot[:, None], tokens], dim=1),
                token_type_ids=functional.pad(token_type_ids, (1, 0)),
                attention_mask=(1 - mask[:, None]) * torch.finfo(tokens.dtype).min,
            ).last_hidden_state

        recognized = read(self.query.expand(len(tokens), -1), recognition_mask)[:, 0]
        choice = functional.gumbel_softmax(self.recognize(recognized), tau=0.67, hard=True)
        states = read(choice @ self.latents, generation_mask)
        next_words = self.next_word(states.flatten(0, 1)[tgt_pos[:, 0]])
        bags = self.bag_of_words(states[:, 0]).log_softmax(-1)
        losses = {
            "response_loss": functional.cross_entropy(next_words, tgt_label[:, 0]),
            "bow_loss": -bags[bow_pos, bow_label].mean(),
        }
        return {"loss": sum(losses.values())} | losses


def small_talk():
    """Each context has several fitting responses: choosing among them is the latent variable's job."""
    things = ["tea", "jazz", "chess", "rain", "soup", "cats", "maps", "trains"]
    openings = [[], ["Hello!", "Hi, how are you?"], ["Good morning.", "Morning. Any news?"]]
    questions = ["Do you like {}?", "What do you think of {}?"]
    answers = ["Yes, I love {}.", "No, {} is not for me.", "Why do you ask about {}?", "I know little of {}."]
    return datasets.Dataset.from_list(
        [
            {"context": [*opening, question.format(thing)], "response": answer.format(thing)}
            for thing, opening, question, answer in itertools.product(things, openings, questions, answers)
        ]
    )


def main(argv=None):
    parser = common.make_parser(__doc__, steps=96, column="context")
    parser.add_argument("--response", default="response", help="the column of responses (default: response)")
    parser.add_argument("--separator", help="what parts the turns of a context that is one text, such as [SEP]")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a row (default: 128)")
    args = parser.parse_args(argv)
    set_seed(0)

    dialogues = common.load_file(args.data, args.column, args.response) if args.data else small_talk()
    tok = common.pretrained(AutoTokenizer, args.model or "google-bert/bert-base-uncased")
    step = hc.Dialogue(tok, args.column, args.response, separator=args.separator, max_length=args.length, roles=True)
    rows = hc.apply(dialogues, step)

    if args.model:  # an encoder with two token types, such as BERT
        body = common.pretrained(AutoModel, args.model, dtype="float32")
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        body = BertModel(BertConfig(vocab_size=len(tok), max_position_embeddings=args.length + 1, **sizes))
    model = Plato(body)
    collator = hc.DataCollatorForDialogue(tok, model=model, latent=True, bow=True, flat_targets=True)
    # `live` brings the columns that `forward` doesn't name, such as where each response starts, past Trainer.
    return common.train(model, hc.live(rows), collator, args, batch_size=16, learning_rate=5e-5 if args.model else 5e-3)


if __name__ == "__main__":
    common.run(main)
