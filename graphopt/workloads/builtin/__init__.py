"""The benchmark models, written as their users would write them."""
