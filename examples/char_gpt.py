"""Train a small GPT on the characters of a UTF-8 text file, and let it write.

    python examples/char_gpt.py book.txt

Without a file, it learns the help topics that come with Python. The last tenth is held out.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from against_eager import Decorator, compare, make_parser, positive
from torch import Tensor, nn
from torch.nn import functional as F

CONTEXT, WIDTH, HEADS, DEPTH, BATCH = 32, 64, 4, 2, 16
FEWEST_CHARACTERS = 10 * (CONTEXT + 1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(characters, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens) + self.positions[: tokens.size(1)]))

    def loss(self, windows: Tensor) -> Tensor:
        return F.cross_entropy(self(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def draw_windows(tokens: Tensor, count: int) -> Tensor:
    return tokens.unfold(0, CONTEXT + 1, 1)[torch.randint(len(tokens) - CONTEXT, (count,))]


def train(decorate: Decorator, tokens: Tensor, characters: int, steps: int) -> GPT:
    model, split = GPT(characters), len(tokens) - len(tokens) // 10
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @decorate
    def step(windows: Tensor) -> None:
        optimizer.zero_grad()
        model.loss(windows).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    held_out = draw_windows(tokens[split:], 128)
    before = model.loss(held_out).item()
    for _ in range(steps):
        step(draw_windows(tokens[:split], BATCH))
    print(f"  Held-out loss: {before:.3f} before, {model.loss(held_out).item():.3f} after")
    return model


@torch.no_grad()
def write(model: GPT, tokens: list[int], count: int) -> list[int]:
    for _ in range(count):
        scores = model(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
        tokens = [*tokens, int(torch.multinomial(scores.softmax(0), 1))]
    return tokens


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=positive, default=5000)
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text("utf-8-sig") if arguments.text else "".join(topics.values())
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {arguments.text} as UTF-8 text: {error}")
    if len(text) < FEWEST_CHARACTERS:
        sys.exit(f"The text needs at least {FEWEST_CHARACTERS} characters, but has {len(text)}.")
    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens = torch.tensor([numbers[character] for character in text])
    model = compare(lambda wrap: train(wrap, tokens, len(alphabet), arguments.steps), arguments)
    print("\nThe model that Abele trained continues the text's first characters:\n")
    print("".join(alphabet[token] for token in write(model, tokens[:CONTEXT].tolist(), 300)))


if __name__ == "__main__":
    main()
