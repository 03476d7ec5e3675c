"""Models in the layout of the Hugging Face Hub, from timm, transformers or sentence-transformers."""
