"""Context parallelism: attention over a sequence that the ranks of a process group share."""

from ._attention import attention
from ._layout import shard, unshard

__all__ = ["attention", "shard", "unshard"]
