"""The register-tiled matrix product behind convolutions, dense layers and matmul."""

from delegate.ops.product.description import Located, Product, Source
from delegate.ops.product.kernel import lower_product
from delegate.ops.product.packing import takes_words

__all__ = ["Located", "Product", "Source", "lower_product", "takes_words"]
