"""Solve a damped oscillator with a physics-informed network, and plot it beside the exact solution.

    pip install matplotlib
    python examples/pinn.py --plot pinn.png

The network sees no solution, only u'' + 2 DAMPING u' + FREQUENCY^2 u = 0, u(0) = 1 and u'(0) = 0.
The compiled step differentiates it twice by time, and then by its weights.
"""

import math
from pathlib import Path

import torch
from against_eager import Decorator, compare, make_parser, positive
from matplotlib.figure import Figure
from torch import Tensor, nn

DAMPING, FREQUENCY, DURATION, POINTS = 0.2, 2.0, 6.0, 64
TIMES = torch.linspace(0, DURATION, 200)[:, None]


def exact(t: Tensor) -> Tensor:
    rate = math.sqrt(FREQUENCY**2 - DAMPING**2)
    return (-DAMPING * t).exp() * ((rate * t).cos() + DAMPING / rate * (rate * t).sin())


def derivative(u: Tensor, t: Tensor) -> Tensor:
    return torch.autograd.grad(u.sum(), t, create_graph=True)[0]


def train(decorate: Decorator, steps: int) -> Tensor:
    net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def solution(t: Tensor) -> Tensor:
        """Meets both initial conditions whatever the weights are."""
        return 1 + t.tanh() ** 2 * net(t - DURATION / 2)

    @decorate
    def step() -> None:
        t = (DURATION * torch.rand(POINTS, 1)).requires_grad_()
        u = solution(t)
        speed = derivative(u, t)
        residual = derivative(speed, t) + 2 * DAMPING * speed + FREQUENCY**2 * u
        optimizer.zero_grad()
        residual.square().mean().backward()
        optimizer.step()
        schedule.step()

    for _ in range(steps):
        step()
    learnt = solution(TIMES).detach()
    print(f"  Largest error after {steps} steps: {(learnt - exact(TIMES)).abs().max():.4f}")
    return learnt


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=positive, default=20_000)
    parser.add_argument("--plot", type=Path, default=Path("pinn.png"), help="the image to write")
    arguments = parser.parse_args()
    figure, plot = Figure(layout="constrained"), arguments.plot
    if plot.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        parser.error("--plot must end in the name of an image format, such as .png or .svg")
    if not plot.parent.is_dir():
        parser.error(f"--plot must be in a folder that exists, and {plot.parent} is not one")
    learnt = compare(lambda decorate: train(decorate, arguments.steps), arguments)

    axes = figure.add_subplot(xlabel="t", ylabel="u(t)", title="A damped oscillator")
    axes.plot(TIMES.numpy(), exact(TIMES).numpy(), color="lightgray", linewidth=5, label="Exact")
    axes.plot(TIMES.numpy(), learnt.numpy(), label="Learnt with Abele")
    axes.legend()
    figure.savefig(plot)
    print(f"Plotted in {plot}")


if __name__ == "__main__":
    main()
