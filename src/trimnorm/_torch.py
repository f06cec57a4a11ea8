"""Every private name of torch that trimnorm uses, so that a new torch breaks one file at most.

The exceptions are the methods that a norm's subclass has to override, in `layers/`.
"""

from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["BatchNorm", "NormBase", "tree_leaves", "tree_map_only"]
