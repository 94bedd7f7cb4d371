"""Writes weave's fit.json: the bets that win the most evidence, on average, from the recorded choices."""

import collections
from importlib import resources
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from benchmarks import corpus
from benchmarks.fitting.recordings import chances_of_pieces, recordings
from blockmark.schemes.weave import advice, bets, lexicons
from blockmark.schemes.weave.contexts import scored_tokens
from blockmark.second_look.model import advice_for, load_model
from blockmark.text.folding import fold
from blockmark.text.plain import plain_vocabulary
from blockmark.text.tokenizer import load_tokenizer

# For each kind of recording: its model, the weight of a token, and the texts that the second look is fitted on.
# GPT-2's texts are many and strong, and the weak ones decide what is missed.
SOURCES = {
    "posts": (corpus.CHAT_MODEL, 1, 384),
    "answers": (corpus.CHAT_MODEL, 1.5, 128),
    "prose": (corpus.MODEL, 0.1, 48),
}
WORDS, HIDDEN = 200, 12
# The share of tokens that are taken to have lost their mark to an edit.
EDITED_IN_OPENING = 0.02
# For runs: a token's weight, and that share. They must serve both a clean chat model and heavily edited GPT-2.
IN_RUNS = {"posts": (1, 0.1), "answers": (1.5, 0.1), "prose": (0.6, 0.48)}
# Keyed bytes are binned, finely where the densities are steep.
_EDGES = np.array([0, 2, 6, 16, 32, 64, 96, 128, 160, 184, 204, 220, 232, 240, 246, 250, 253, 255, 256])


class Text(NamedTuple):
    """The scored pieces of one recording."""

    kind: str
    tokens: np.ndarray
    places: np.ndarray
    events: np.ndarray
    """6 if it is early, plus 3 if it is known, plus its novelty."""
    chances: np.ndarray
    races: list
    """The chances of all pieces at each place."""
    text: str


def texts_of(data, kind):
    tokenizer = load_tokenizer(SOURCES[kind][0])
    # With no stakes, a token's bet tells what has happened to it.
    lexicon = lexicons.of_stakes(tokenizer, np.zeros((tokenizer.size + 1, 2)), (0, 1, 2), known=3, early=6)
    for recording in recordings(data, kind):
        text, tokens, races = chances_of_pieces(recording, tokenizer)
        _, places, events, _ = scored_tokens(tokens, np.array([0, len(tokens)]), lexicon, 0, 0)
        pieces = plain_vocabulary(tokenizer).pieces[tokens]
        chances = np.array([races[place][pieces[place]] for place in places])
        yield Text(kind, tokens, places, events.astype(int), chances, races, text)


def vocabulary_of(text):
    return plain_vocabulary(load_tokenizer(SOURCES[text.kind][0]))


def commonest_words(texts):
    pieces = ({vocabulary_of(text).forms[token].strip() for token in text.tokens} for text in texts)
    counts = collections.Counter(piece for own in pieces for piece in own if piece.isascii())
    return sorted(piece.decode() for piece, _ in sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:WORDS])


class Outcomes(NamedTuple):
    """Some keyed numbers of marked text, and the shapes of the bets on them."""

    kinds: np.ndarray
    marked: np.ndarray
    """The probability of each bin."""
    shapes: np.ndarray
    """(shapes, 256)"""


def winners(texts):
    chances = np.concatenate([text.chances for text in texts])
    kinds = np.concatenate([[text.kind] * len(text.chances) for text in texts])
    return Outcomes(kinds, np.diff((_EDGES / 256) ** (1 / chances[:, None]), axis=1), bets.Bets(np.eye(5)).densities)


def losers(kinds, chances):
    chance, edges = np.clip(chances, 1e-6, 0.999)[:, None], _EDGES / 256
    below = (edges - chance * edges ** (1 / chance)) / (1 - chance)
    return Outcomes(kinds, np.diff(below, axis=1), bets.Bets(np.eye(5), advice.RIVAL_SHAPES).densities)


def maximise(outcomes, odds_of, parameters, penalty, settings=None):
    """Fits the parameters, and returns the nats that they win in all for each kind of text."""
    kinds, marked, shapes = outcomes
    settings = settings or {kind: (weight, EDITED_IN_OPENING) for kind, (_, weight, _) in SOURCES.items()}
    weights, edited = np.array([settings[kind] for kind in kinds], np.float32).T
    weights, edited = torch.tensor(weights), edited[:, None]
    bins = torch.tensor((1 - edited) * marked + edited * np.diff(_EDGES) / 256, dtype=torch.float32)
    densities = torch.tensor(np.add.reduceat(shapes, _EDGES[:-1], 1) / np.diff(_EDGES)).float()
    optimiser = torch.optim.LBFGS(parameters, max_iter=150, line_search_fn="strong_wolfe")

    def nats():
        return (bins * (odds_of().softmax(1) @ densities).log()).sum(1)

    def loss():
        optimiser.zero_grad()
        value = (penalty * sum(part.square().sum() for part in parameters) - nats() @ weights) / 1000
        value.backward()
        return value

    optimiser.step(loss)
    won = nats().detach().numpy()
    return np.array([won[kinds == kind].sum() for kind in SOURCES])


def fit_first_look(texts, words):
    """Returns the fields of a Fit but the last, each token's bet, and the nats."""
    tables = {v: (bets.kinds_of(v), bets.word_numbers(v, words) % (WORDS + 1)) for v in set(map(vocabulary_of, texts))}
    columns = []
    for text in texts:
        kinds, numbers = (table[text.tokens] for table in tables[vocabulary_of(text)])
        before = np.append(bets.START, kinds)[text.places], np.append(WORDS, numbers)[text.places]
        events = text.events % 3, 1 - text.events // 3 % 2, 1 - text.events // 6
        columns.append([kinds[text.places], before[0], numbers[text.places], before[1], *events])
    columns = torch.tensor(np.concatenate(columns, axis=1))
    effects = [torch.zeros(size, requires_grad=True) for size in (bets.KINDS, bets.KINDS, WORDS, WORDS, 3, 1, 1)]
    middle, slope = torch.zeros(5, requires_grad=True), torch.linspace(0, 1, 5, requires_grad=True)

    def stakes(parts):
        # The entry after an effect's last is for the tokens that it leaves alone.
        return sum(
            torch.cat([part, part.new_zeros(1)]).index_select(0, column)
            for part, column in zip(parts, columns, strict=True)
        )

    nats = maximise(
        winners(texts), lambda: middle + stakes(effects)[:, None] * slope, [*effects, middle, slope], penalty=1
    )
    lowest, highest = np.quantile(stakes(effects).detach(), [0.001, 0.999])
    unit = (highest - lowest) / (bets.LEVELS - 1)
    rounded = [(part.detach() / unit).round().long() for part in effects]
    rounded[0] -= round(lowest / unit)
    own_kind, next_kind, own_word, next_word, novelty, (known,), (early,) = (part.tolist() for part in rounded)
    odds = np.array([(middle + round(lowest / unit) * unit * slope).tolist(), (unit * slope).tolist()])
    levels = stakes(rounded).clamp(0, bets.LEVELS - 1).numpy()
    fields = {
        "kinds": list(zip(own_kind, next_kind, strict=True)),
        "words": dict(zip(words, zip(own_word, next_word, strict=True), strict=True)),
        "novelty": novelty,
        "known": known,
        "early": early,
        "opening_odds": odds.round(4).tolist(),
        "run_odds": fit_runs(texts, levels, odds).round(4).tolist(),
    }
    return fields, bets.softmax(odds[0] + levels[:, None] * odds[1]), nats


def fit_runs(texts, levels, odds):
    """Returns the odds for the same levels in an edited text."""
    scale = np.array([[1], [bets.LEVELS]])
    scaled, rows = (
        torch.tensor(odds * scale).float().requires_grad_(),
        torch.tensor((levels / bets.LEVELS)[:, None]).float(),
    )
    maximise(winners(texts), lambda: scaled[0] + rows * scaled[1], [scaled], penalty=0.1, settings=IN_RUNS)
    return scaled.detach().numpy() / scale


def fit_network(features, outcomes):
    given = torch.tensor(features).float()
    layers = [torch.nn.Linear(given.shape[1], HIDDEN), torch.nn.Linear(HIDDEN, 5)]
    network = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1])
    nats = maximise(outcomes, lambda: network(given), list(network.parameters()), penalty=0.3)
    return [torch.vstack([layer.weight.T, layer.bias]).double().round(decimals=3).tolist() for layer in layers], nats


def fit_second_look(texts, shares):
    """Returns the two networks, and the nats that each wins."""
    model = load_model(corpus.SMALL_CHAT_MODEL)
    advices = [advice_for(t.tokens, load_tokenizer(SOURCES[t.kind][0]), model.forecast(fold(t.text)[0])) for t in texts]
    scored = [[part[text.places] for part in own] for text, own in zip(texts, advices, strict=True)]
    forecast, rivals, guessed = map(np.concatenate, zip(*scored, strict=True))
    features, won = advice.own_features(forecast, shares), winners(texts)
    races = [text.races[place] for text in texts for place in text.places]
    # Rivals add a tenth, which matters to short posts alone.
    rows, ranks = np.nonzero((guessed >= advice.LEAST_RIVAL) & (won.kinds == "posts")[:, None])
    chances = np.array([races[row].get(rivals[row, rank], 0.0) for row, rank in zip(rows, ranks, strict=True)])
    adviser, own_nats = fit_network(features, won)
    against = advice.rival_features(features[rows], guessed[rows, ranks])
    rival_adviser, rival_nats = fit_network(against, losers(won.kinds[rows], chances))
    return {"adviser": adviser, "rival_adviser": rival_adviser}, own_nats, rival_nats


def per_token(nats, texts):
    counts = [sum(len(text.places) for text in texts if text.kind == kind) for kind in SOURCES]
    return [f"{own:.3f}" for own in nats / counts]


def main():
    data = corpus.arguments(__doc__).parse_args().data
    torch.manual_seed(0)
    by_kind = {kind: list(texts_of(data, kind)) for kind in SOURCES}
    advised = [text for kind, own in by_kind.items() for text in own[: SOURCES[kind][2]]]
    texts = advised + [text for kind, own in by_kind.items() for text in own[SOURCES[kind][2] :]]
    fields, shares, first = fit_first_look(texts, commonest_words(texts))
    networks, second, rivals = fit_second_look(advised, shares[: sum(len(text.places) for text in advised)])
    lines = (f'"{name}": {msgspec.json.encode(value).decode()}' for name, value in (fields | networks).items())
    resources.files(bets.__package__).joinpath("fit.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    body = [
        ["First look", *per_token(first, texts)],
        ["Second look", *per_token(second, advised)],
        ["Its rivals", *per_token(rivals, advised)],
    ]
    corpus.table(["Nats a token", *SOURCES], body)


if __name__ == "__main__":
    main()
