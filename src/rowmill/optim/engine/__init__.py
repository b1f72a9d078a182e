"""What all optimizers share: recording a rule, keeping its state and taking a step."""
