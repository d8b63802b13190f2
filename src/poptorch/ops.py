"""Operations that a model may use inside an executor. Each also works in plain PyTorch."""

from torch import Tensor

from poptorch._dialect import current_dialect

__all__ = ["identity_loss"]


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Mark `x`, reduced by "sum", "mean" or "none", as the loss that training should lower."""
    if reduction not in ("sum", "mean", "none"):
        raise AssertionError(f"Unsupported reduction type {reduction!r}: use sum, mean or none.")
    loss = x if reduction == "none" else x.sum() if reduction == "sum" else x.mean()
    dialect = current_dialect()
    return loss if dialect is None else dialect.losses.mark(dialect.twin(loss))
