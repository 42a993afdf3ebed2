"""Fine-tuning pretrained models: a language model and a text classifier."""
