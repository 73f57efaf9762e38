"""Tiny random transformers, a tokenizer for them, and files of text."""

import csv
import random

import huggingface_hub.constants
import huggingface_hub.utils
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

GOOD, BAD = ["good", "great", "fine"], ["bad", "dull", "poor"]
FILLER = ["the", "film", "was", "a", "very", "and", "story", "in", "met"]
NAMES = ["anna", "paris", "##ville", "##s", "new", "york"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", ",", *GOOD, *BAD, *FILLER, *NAMES]
SENTIMENTS = ("NEGATIVE", "POSITIVE")
TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


def set_offline(monkeypatch, offline):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    # Before version 1, the client reads that only for a new session.
    getattr(huggingface_hub.utils, "reset_sessions", lambda: None)()


def read_offline(monkeypatch, cache):
    """Models that are asked for by name come from the folder `cache`."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    set_offline(monkeypatch, True)
    # transformers 4 has its own copy of both settings.
    monkeypatch.setattr(transformers.utils.hub, "TRANSFORMERS_CACHE", str(cache), raising=False)
    monkeypatch.setattr(transformers.utils.hub, "_is_offline_mode", True, raising=False)


def backend():
    found = Tokenizer(models.WordPiece({word: i for i, word in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    found.normalizer, found.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    found.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    found.decoder = decoders.WordPiece()
    return found


def tokenizer():
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend(), model_input_names=names, **special
    )


def network(name="BertForSequenceClassification", labels=SENTIMENTS, **settings):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"vocab_size": 40, "max_position_embeddings": 40, "initializer_range": 0.3, "pad_token_id": 0}
    return cls(cls.config_class(**sizes | settings, id2label=dict(enumerate(labels)))).eval()


def tagger(**settings):
    return network("BertForTokenClassification", TAGS, **settings)


def folder(path, net):
    net.save_pretrained(path)
    tokenizer().save_pretrained(path)
    return path


def reviews(count, seed=0):
    """Texts of mixed lengths, each with one word that gives its label."""
    choose, rows = random.Random(seed), []
    for number in range(count):
        words = [*choose.choices(FILLER, k=choose.randint(2, 12)), choose.choice((BAD, GOOD)[number % 2])]
        choose.shuffle(words)
        rows.append((" ".join(words), SENTIMENTS[number % 2].lower()))
    return rows


def sentences(count, seed=0):
    """Lists of (word, tag)."""
    choose = random.Random(seed)
    phrases = [[("Anna", "B-PER")], [("Parisville", "B-LOC")], [("New", "B-LOC"), ("York", "I-LOC")]]
    phrases += [[(word, "O")] for word in FILLER]
    return [
        [pair for each in choose.choices(phrases, k=choose.randint(2, 9)) for pair in each]
        for _ in range(count)
    ]


def write_csv(path, rows, header=("text", "label"), **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def write_conll(path, tagged):
    path.write_text("\n\n".join("\n".join(f"{word}\t{tag}" for word, tag in each) for each in tagged) + "\n")
    return path


def questions(count, seed=0):
    """Rows with one name in the passage or, in a third of them, two. Either may be the answer."""
    choose, rows = random.Random(seed), []
    for number in range(count):
        names = choose.sample(["Anna", "Paris"], 1 + (number % 3 == 0))
        words = [*choose.choices(FILLER, k=choose.randint(3, 45)), *names]
        choose.shuffle(words)
        asked = " ".join(choose.choices(FILLER, k=3))
        rows.append(
            {"question": asked, "context": " ".join(words), "answers": names[:1], "group": number // 2}
        )
    return rows
