"""Language models against their cheap rivals: distillation, little text, and forgetting."""
