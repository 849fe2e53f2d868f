"""Matrix optimizers against AdamW, each tuned with the same budget."""
