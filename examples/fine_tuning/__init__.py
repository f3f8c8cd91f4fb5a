"""The parts of `fine_tune.py`: the architecture, the data, and Hugging Face's folders."""
