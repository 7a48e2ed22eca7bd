"""Holds every model type of transformers, at a tiny size, to its own eager attention."""

import os

# Workers are forked, to share the imports. They can use a GPU only if no import has opened it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# Some default configurations name a pretrained backbone, which is not to be fetched.
os.environ["HF_HUB_OFFLINE"] = "1"
