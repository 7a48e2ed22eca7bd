"""FlashCore as an attention implementation of Hugging Face transformers.

transformers calls `masks.make_mask` once in a forward pass and `layer.attend` in each layer.
`admission` judges a model as it loads. They are imported late, since transformers is optional.
"""

# transformers gives a name that contains "flash" or "sdpa" the treatment of those libraries.
NAME = "rust_attention"


def register_transformers() -> None:
    """Makes `attn_implementation="rust_attention"` available to transformers' models.

    A model that FlashCore cannot run as eager attention would raises `ValueError` as it loads.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    from . import admission, layer, masks

    AttentionInterface.register(NAME, layer.attend)
    # With no mask function of the same name, transformers would drop padding without a word.
    AttentionMaskInterface.register(NAME, masks.make_mask)
    admission.watch_loading()
