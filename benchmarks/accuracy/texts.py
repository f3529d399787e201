"""Seeded inputs: prose, code, tables and other languages, mixed at random."""

import argparse
import inspect
import random
from functools import cache
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

PIECES = [
    "The glacier had retreated two hundred metres since the last survey.",
    "She tuned the cello twice, then played the slow movement from memory.",
    "Preheat the oven to 180 degrees and butter a shallow tin.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "SELECT city, COUNT(*) FROM orders GROUP BY city ORDER BY 2 DESC;",
    "Der Zug nach Hamburg hat heute zwanzig Minuten Verspätung.",
    "Il pleuvait depuis trois jours et personne ne sortait plus.",
    "| year | tonnes |\n| 1998 | 4,210 |\n| 1999 | 3,975 |\n",
    "Why do cats knead blankets? Nobody is entirely sure.",
    "The committee voted 7 to 2 against extending the lease.",
    "If x + 3 = 11 and y = 2x, then y must be 16.",
    "ERROR 2031-04-09 12:00:41 connection reset by peer (retry 3/5)",
    "Dear tenant, the water will be shut off on Tuesday morning.",
    "Mitochondria turn sugar and oxygen into a form of energy that cells can spend.",
    "ha ha ha ha ha ha ha ha",
    '{"id": 17, "tags": ["red", "small"], "price": 4.5}',
    "He said nothing, folded the map, and started walking north.",
    "The treaty of that year ended the war but settled almost none of its causes.",
    "Turn left at the bakery; the library is the third door on your right.",
    "Shares fell 3.2% after the company cut its forecast for the second time.",
    "A violin has four strings, a guitar six, and a concert harp forty-seven.",
    "for (int i = 0; i < n; ++i) total += weights[i] * inputs[i];",
]


def text(seed: int) -> str:
    return " ".join(random.Random(seed).sample(PIECES, 12))


@cache
def _documents() -> list[str]:
    prose = [page for page in topics.values() if len(page) > 8000]
    return prose + [inspect.getsource(module) for module in (argparse, inspect, random)]


def passage(seed: int) -> str:
    """Real prose, code or tables: 5,000 characters of Python's own manual or library."""
    rng = random.Random(seed)
    document = rng.choice(_documents())
    start = rng.randrange(len(document) - 5000)
    return document[start : start + 5000]


def sound(seed: int) -> torch.Tensor:
    """Three seconds at 16 kHz of a gliding tone with overtones, in bursts like syllables."""
    generator = torch.Generator().manual_seed(seed)
    knots = torch.rand(1, 2, 24, generator=generator)
    pitch, loudness = F.interpolate(knots, 48_000, mode="linear")[0]
    phase = (2 * torch.pi * (90 + 160 * pitch) / 16_000).cumsum(0)
    voice = sum(torch.sin(n * phase) / n for n in range(1, 12))
    return 0.2 * loudness**2 * voice + 0.003 * torch.randn(48_000, generator=generator)


def image(seed: int, side: int = 112) -> torch.Tensor:
    """Blobs at several scales, which is roughly how photographs are distributed."""
    generator = torch.Generator().manual_seed(seed)
    layers = [
        F.interpolate(torch.randn(1, 3, n, n, generator=generator), side, mode="bicubic") / n**0.5
        for n in (2, 4, 8, 16, 56)
    ]
    return torch.stack(layers).sum(0)
