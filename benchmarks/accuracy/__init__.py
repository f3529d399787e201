"""How often the verdict is right, on pretrained models with seeded random faults."""
