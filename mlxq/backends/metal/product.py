"""What our Metal products have in common."""

from mlxq.backends.base import Product

# Above this many rows, decoding to a dense stripe for MLX's matmul beats decoding in the product.
MOST_FUSED_ROWS = 32
STRIPE_WEIGHTS = 1 << 25


class MetalProduct(Product):
    """A product on our own kernels, which are checked before a model relies on them."""

    # Equal for products that run the same compiled kernels.
    variant: str


def products_per_pass(count: int, experts: int, is_sorted: bool) -> int:
    """How many products share one decode. Gathered ones must come in long runs of one expert."""
    if experts > 1:
        return 8 if is_sorted and count >= 4 * experts else 1
    return 1 if count == 1 else 4 if count <= 4 else 8
