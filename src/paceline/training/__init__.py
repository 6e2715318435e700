"""Fine-tuning, on torch and PEFT."""
