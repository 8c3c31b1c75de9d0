"""Draft heads: small models that guess the next tokens from the main model's hidden states."""
