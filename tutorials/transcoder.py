"""One class four ways: a VAE, image to text, a Bayesian classifier, and numerals to words.

The digits come with scikit-learn, and the numbers are spelled by rule. It all takes about a minute.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

from pyro_ext import VariationalTranscoder
from pyro_ext.models import (
    BernoulliHead,
    CategoricalHead,
    NormalHead,
    SequenceDecoder,
    SequenceEncoder,
    Vocabulary,
)

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEENS = ["ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen"]
TEENS += ["eighteen", "nineteen"]
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
LATENT_DIM, SHOWN = 8, 12

torch.manual_seed(0)
pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
images = pixels.float() / 16
test, train = torch.randperm(len(images)).tensor_split([300])


def image_encoder():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), NormalHead(128, LATENT_DIM))


@torch.no_grad()
def report(title, transcoder, y, x):
    total, reconstruction, kl, _ = transcoder.free_energy(y, x, num_samples=10)
    print(
        f"{title}: held-out free energy {total.mean():.2f} = "
        f"reconstruction {reconstruction.mean():.2f} + KL {kl.mean():.2f}"
    )


# 1. With no x, the output is the input: a VAE.
vae = VariationalTranscoder(
    image_encoder(), nn.Sequential(nn.Linear(LATENT_DIM, 128), nn.ReLU(), BernoulliHead(128, 64))
)
vae.fit(images[train], num_steps=4000, anneal=0.5)
report("VAE", vae, images[test], images[test])

# 2. Image to text. At a KL weight of 1 this decoder would do as well to ignore z, and spell a
# name at random. The default for pairs is 0.05, which makes it worth reading the image.
letters = Vocabulary(NAMES)
names = letters.encode(NAMES)[labels]
reader = VariationalTranscoder(
    image_encoder(), SequenceDecoder(LATENT_DIM, len(letters), max_length=5, hidden_dim=32)
)
reader.fit(images[train], names[train], num_steps=1500)
report("Image to text", reader, images[test], names[test])
written = reader.transcode(images[test])
print(f"  {(written == names[test]).all(-1).float().mean():.1%} of the names are right")

# 3. A classifier that averages over its uncertain z.
classifier = VariationalTranscoder(image_encoder(), CategoricalHead(LATENT_DIM, 10))
classifier.fit(images[train], labels[train], num_steps=1500)
report("Classifier", classifier, images[test], labels[test])
with torch.no_grad():
    z = classifier.encode(images[test]).sample((200,))
    confidence, guesses = classifier.decoder(z).probs.mean(0).max(-1)
is_right = guesses == labels[test]
print(
    f"  {is_right.float().mean():.1%} are right. Its mean confidence is "
    f"{confidence[is_right].mean():.2f} in those and {confidence[~is_right].mean():.2f} in the rest"
)


# 4. Sequence to sequence: from "4017" to "four thousand seventeen".
def in_words(number):
    if number < 20:
        return [(NAMES + TEENS)[number]]
    if number < 100:
        head, rest = [TENS[number // 10 - 2]], number % 10
    else:
        unit, name = (100, "hundred") if number < 1000 else (1000, "thousand")
        head, rest = [*in_words(number // unit), name], number % unit
    return head + (in_words(rest) if rest else [])


numerals = [str(number) for number in torch.randperm(100_000)[:12_000].tolist()]
phrases = [in_words(int(numeral)) for numeral in numerals]
figures, words = Vocabulary(numerals), Vocabulary(phrases)
written_as, spoken_as = figures.encode(numerals), words.encode(phrases)
unseen, seen = slice(2000), slice(2000, None)
speaker = VariationalTranscoder(
    nn.Sequential(SequenceEncoder(len(figures), hidden_dim=64), NormalHead(128, 32)),
    SequenceDecoder(32, len(words), max_length=max(map(len, phrases))),
)
speaker.fit(written_as[seen], spoken_as[seen], num_steps=2000, anneal=0.5)
report("Numerals to words", speaker, written_as[unseen], spoken_as[unseen])
said = speaker.transcode(written_as[unseen])
print(
    f"  {(said == spoken_as[unseen]).all(-1).float().mean():.1%} of unseen numbers are wholly right"
)
for numeral, guess in zip(numerals[:6], words.decode(said), strict=False):
    print(f"  {numeral:>6}  {' '.join(guess)}")

with torch.no_grad():
    rebuilt = vae.decode(vae.encode(images[test]).mean).mean
    imagined = vae.decode(torch.randn(SHOWN, LATENT_DIM)).mean
doubted = confidence.argsort()[:SHOWN]
lines = {
    "Held-out digits, as the reader names them": (
        images[test],
        ["".join(name) for name in letters.decode(written)],
    ),
    "The VAE's reconstructions": (rebuilt, [""] * SHOWN),
    "Decoded draws of the VAE's prior": (imagined, [""] * SHOWN),
    "The digits of which the classifier is least sure": (
        images[test][doubted],
        [f"{guesses[index]}: {confidence[index]:.0%}" for index in doubted],
    ),
}
figure = plt.figure(figsize=(11, 6), layout="constrained")
for strip, (title, line) in zip(figure.subfigures(len(lines)), lines.items(), strict=True):
    strip.suptitle(title)
    for axes, image, caption in zip(strip.subplots(1, SHOWN), *line, strict=False):
        axes.imshow(image.view(8, 8).numpy(), cmap="gray", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[], xlabel=caption)
figure.savefig("transcoder.png", dpi=90)
print("Saved transcoder.png")
