"""Fine-tuning a pretrained text classifier."""
