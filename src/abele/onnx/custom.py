"""Nodes of other domains, which run as `torch.library` ops."""

from abele.onnx.registry import Op


def find_custom_op(domain: str, name: str) -> Op | None:
    return None
