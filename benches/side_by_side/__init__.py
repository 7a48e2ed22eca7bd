"""Measures FlashCore beside FlashAttention-3, FlashAttention-4 and PyTorch's back ends.

`suites` says which `cells` to measure, and `supervisor` has a `worker` process measure them. For
each cell, a `heat` makes `inputs`, builds the calls of the `contenders`, takes `timing`s and does
the `checking`. `report` and `charts` read only what was stored, so they need neither a GPU nor
PyTorch.
"""
