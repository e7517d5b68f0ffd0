"""The phoneme error rate of an LSTM transcoder from spelling to phonemes, on held-out words."""

import csv
import gzip
import itertools
import time
from collections import defaultdict

import torch
from torch import nn

from pyro_ext import VariationalTranscoder
from pyro_ext.models import NormalHead, SequenceDecoder, SequenceEncoder, Vocabulary

from .files import add_data_argument

LATENT_DIM, ENCODER_DIM, DECODER_DIM = 64, 128, 256
BATCH_SIZE, ANNEAL = 128, 0.5


def add_arguments(parser):
    add_data_argument(parser, "text/cmudict_g2p.csv.gz")
    parser.add_argument("--split", choices=["valid", "test"], default="test")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--kl-weight", type=float, default=0.02)


def read_pairs(path):
    """The words and their phonemes, by split. A word may have several pronunciations."""
    pairs = defaultdict(list)
    with gzip.open(path, "rt", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            pairs[row["split"]].append((row["word"], row["phonemes"].split()))
    return pairs


def batches_of(pairs, letters, phonemes):
    """Words of like length go together, which spares most of the padding."""
    shuffled = [pairs[index] for index in torch.randperm(len(pairs)).tolist()]
    ordered = sorted(shuffled, key=lambda pair: len(pair[0]))
    for start in range(0, len(ordered), BATCH_SIZE):
        words, sounds = zip(*ordered[start : start + BATCH_SIZE], strict=True)
        yield letters.encode(words), phonemes.encode(sounds)


def edit_distance(first, second):
    above = range(len(second) + 1)
    for count, symbol in enumerate(first, 1):
        row = [count]
        for other, (diagonal, upper) in zip(second, itertools.pairwise(above), strict=True):
            row.append(min(diagonal + (symbol != other), upper + 1, row[-1] + 1))
        above = row
    return above[-1]


def error_rates(guesses, references):
    """Edits per phoneme and the share of words with any, against each word's nearest reference."""
    nearest = [
        min((edit_distance(guess, option), len(option)) for option in options)
        for guess, options in zip(guesses, references, strict=True)
    ]
    edits, lengths = zip(*nearest, strict=True)
    return sum(edits) / sum(lengths), sum(map(bool, edits)) / len(edits)


def unstressed(sounds):
    return [sound.rstrip("012") for sound in sounds]


@torch.no_grad()
def report(transcoder, pairs, letters, phonemes):
    references = defaultdict(list)
    for word, sounds in pairs:
        references[word].append(sounds)
    guesses = phonemes.decode(transcoder.transcode(letters.encode(references)))
    bare = [list(map(unstressed, options)) for options in references.values()]
    for name, (phoneme_rate, word_rate) in {
        "with stress": error_rates(guesses, references.values()),
        "without stress": error_rates(map(unstressed, guesses), bare),
    }.items():
        print(f"  {name:15} phoneme errors {phoneme_rate:6.2%}, word errors {word_rate:6.2%}")
    terms = [transcoder.free_energy(*batch) for batch in batches_of(pairs, letters, phonemes)]
    total, reconstruction, kl = (torch.cat([part[i] for part in terms]).mean() for i in range(3))
    print(
        f"  {len(references)} words; free energy {total:.2f} = reconstruction "
        f"{reconstruction:.2f} + KL {kl:.2f} nats",
        flush=True,
    )


def run(options):
    torch.set_default_dtype(torch.float32)
    pairs = read_pairs(options.data)
    words, sounds = zip(*pairs["train"], strict=True)
    letters, phonemes = Vocabulary(words), Vocabulary(sounds)
    for seed in options.seeds:
        torch.manual_seed(seed)
        transcoder = VariationalTranscoder(
            nn.Sequential(
                SequenceEncoder(len(letters), ENCODER_DIM), NormalHead(2 * ENCODER_DIM, LATENT_DIM)
            ),
            SequenceDecoder(LATENT_DIM, len(phonemes), max(map(len, sounds)), DECODER_DIM),
        )
        start = time.perf_counter()
        transcoder.fit(
            batches=list(batches_of(pairs["train"], letters, phonemes)),
            num_steps=options.steps,
            kl_weight=options.kl_weight,
            anneal=ANNEAL,
            progress=False,
        )
        print(f"seed {seed}, {options.split} split, trained in {time.perf_counter() - start:.0f} s")
        report(transcoder, pairs[options.split], letters, phonemes)
