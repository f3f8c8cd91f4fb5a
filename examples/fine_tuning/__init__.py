"""The parts of `fine_tune.py`: the architecture, the data, and Hugging Face's folders."""

import os

# Without PyTorch, `transformers` warns that its models are unavailable. None of them is used here.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
