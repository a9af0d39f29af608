"""Training: options.py -> defaults.py -> resolve.py -> trainer.py -> step.py."""
