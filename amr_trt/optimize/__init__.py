"""Making a model faster while it stays accurate: quantize, compare, tune and profile."""
