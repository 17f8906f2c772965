"""Each rewrites a convolution as gathers, a contraction and an epilogue."""
