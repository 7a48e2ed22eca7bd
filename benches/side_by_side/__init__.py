"""Measures FlashCore beside PyTorch's attention back ends.

`suites` says what to measure, and `supervisor` has a `worker` process measure it. The worker makes
`inputs`, builds the calls of the `contenders`, takes `timing`s and does the `checking`. `report`
and `charts` read only what was stored, so they need neither a GPU nor PyTorch.
"""
